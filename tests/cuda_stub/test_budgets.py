import pytest

from cake_planner.families import FAMILIES
from tests.cuda_stub import budgets
from tests.cuda_stub.measure import Case, measure
from tests.cuda_stub.stub import CARDS

# sm_90 goes first, because torch picks its kind of attention by the first card that it meets.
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
]
QUICK = {
    Case("llama", "sm_90"),
    Case("qwen3_moe", "sm_86", "int4"),
    Case("gemma3_text", "sm_75"),
    Case("qwen3_5_text", "sm_90"),
}


def _marked(case):
    return pytest.param(case, id=str(case), marks=[pytest.mark.quick] if case in QUICK else [])


@pytest.mark.parametrize("case", [_marked(case) for case in CASES])
def test_a_model_loads_decodes_and_resplits_within_its_budgets(case, record_property):
    measurement = measure(case)
    record_property("counts", budgets.table_row(case, measurement))
    if found := budgets.breaches(measurement):
        lines = (
            f"{name} ({len(places)}): {'; '.join(places[:8])}" for name, places in found.items()
        )
        pytest.fail("\n".join(lines), pytrace=False)
