import pytest

from cake_planner.model.families import FAMILIES
from tests.cuda_stub import budgets
from tests.cuda_stub.measure import Case, measure
from tests.cuda_stub.stub import CARDS

# sm_90 goes first, because torch picks its attention kernel for the first GPU that it uses.
CASES = [
    *(Case(family, card) for card in reversed(CARDS) for family in FAMILIES),
    *(
        Case(family, card, weights)
        for card in reversed(CARDS)
        for family in ("llama", "qwen3_moe")
        for weights in ("int8", "int4", "fp8")
    ),
    Case("llama", "sm_90", "gptq"),
    Case("llama", "sm_90", "awq"),
    Case("llama", "sm_90", "q4_k_m"),
    Case("qwen3_moe", "sm_86", "q4_k_m"),
    Case("gpt_oss", "sm_86", "mxfp4"),
    *(Case(family, "sm_86", kv_cache_dtype="int8") for family in ("gemma3_text", "deepseek_v3")),
    Case("llama", "sm_90", ranks=2),
    Case("llama", "sm_90", "q4_k_m", ranks=8),
    Case("qwen3_moe", "sm_86", "int4", ranks=8),
    Case("gpt_oss", "sm_86", "mxfp4", ranks=4),
    Case("deepseek_v3", "sm_90", ranks=2),
]
QUICK = {
    Case("llama", "sm_90"),
    Case("qwen3_moe", "sm_86", "int4"),
    Case("gemma3_text", "sm_75"),
    Case("qwen3_5_text", "sm_90"),
}
OVER_THE_PLAN = {Case("glm4", "sm_75"): 2}
"""Known excesses in MiB. A plan has no fixed term for cuBLAS's workspaces or the graphs' pool."""


def _marked(case):
    return pytest.param(case, id=str(case), marks=[pytest.mark.quick] if case in QUICK else [])


@pytest.mark.parametrize("case", [_marked(case) for case in CASES])
def test_a_model_loads_decodes_and_resplits_within_its_budgets(case, record_property):
    measurement = measure(case)
    record_property("counts", budgets.table_row(case, measurement))
    found, excess = budgets.breaches(measurement), budgets.mib_over_the_plan(measurement)
    if list(found) == ["memory"] and excess <= OVER_THE_PLAN.get(case, 0):
        pytest.xfail(f"{excess} MiB over the plan, from {found['memory'][0]}")
    if found:
        lines = (f"{name} ({len(at)}): {'; '.join(at[:8])}" for name, at in found.items())
        pytest.fail("\n".join(lines), pytrace=False)
    assert case not in OVER_THE_PLAN, "this case fits its plan; remove it from OVER_THE_PLAN"


def test_offloaded_experts_cost_their_layer_its_graph_and_nothing_else():
    measurement = measure(Case("granitemoe", "sm_86", offloaded=(0,)))
    found = budgets.breaches(measurement)
    assert set(found) == {"replays", "syncs"}, found
    assert not [place for places in found.values() for place in places if "layers 1," in place]
