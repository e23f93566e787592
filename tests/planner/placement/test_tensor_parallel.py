import pytest

from cake_planner.errors import CakeError
from cake_planner.inventory.occupancy import held_gpus
from cake_planner.inventory.resource_slices import cards_of, with_slices
from cake_planner.placement.cluster import NoFit, plan_cluster
from cake_planner.schema.spec import parse_spec
from tests.planner.inventory.dra_samples import allocated_claim, card, resource_slice
from tests.planner.samples import LLAMA_8B, LLAMA_70B, TINY, gpu_pod, node, shape_of

SHAPE = shape_of(LLAMA_8B)
GPU = "nvidia.com/gpu"


def l4s(name, count, **more):
    return node(name, "NVIDIA-L4", 23034, count, **more)


def planned(nodes, ranks=2, previous=None, shape=SHAPE, placement=(), options=(), **spec):
    placement = {"tensorParallel": ranks} | dict(placement)
    spec = parse_spec({"model": {"id": "a/b"}, "context": 512, "placement": placement} | spec)
    stages = previous.stage_statuses if previous else ()
    return plan_cluster(spec, shape, nodes, stages, name="chat", **dict(options))


def holding(plan=None, pods=(), claims=()):
    """The occupancy that another cluster finds."""
    other = {"metadata": {"name": "other"}, "status": {"stages": plan.stages if plan else []}}
    return {"held": held_gpus(pods, [other], ("default", "chat"), claims=claims)}


def test_a_stage_takes_whole_groups_of_one_node():
    plan = planned([l4s("five", 5), l4s("one", 1)], replicas=3)
    assert [(s.node, s.ranks, s.layers) for s in plan.stage_statuses] == [("five", 2, "0-31")] * 2
    assert plan.skipped[0]["reason"].endswith("needs 2 equal whole GPUs, but it has 1")
    alone = planned([l4s("one", 1)], 1).workers.popitem()[1]
    assert plan.workers.popitem()[1].weight_bytes == pytest.approx(alone.weight_bytes / 2, rel=0.01)


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (l4s("a", 1, labels={f"{GPU}.replicas": "4"}, offers={GPU: "4"}), "time-sliced GPUs"),
        (
            l4s(
                "a",
                1,
                labels={f"{GPU}.replicas": "2", f"{GPU}.sharing-strategy": "mps"},
                offers={GPU: "2"},
            ),
            "MPS shares",
        ),
        (node("a", "NVIDIA-A100-SXM4-80GB-MIG-3g.40gb", 40192, 2), "MIG slices"),
    ],
)
def test_parts_of_a_gpu_are_left_out(odd, cause):
    with pytest.raises(NoFit, match=f"2 equal whole GPUs, but it has {cause}"):
        planned([odd])


def test_a_plan_holds_all_its_gpus_and_needs_all_of_them_free():
    nodes = [l4s("a", 3)]
    with pytest.raises(NoFit, match="it has 1 free, and CakeCluster default/other holds the rest"):
        planned(nodes, options=holding(planned(nodes)))
    assert len(planned(nodes, 1, options=holding(planned(nodes)), replicas=3).pipelines) == 1
    assert planned(nodes, options=holding(pods=[gpu_pod("train", "a")])).pipelines


def test_a_running_stage_keeps_its_name_when_others_take_the_spare_gpus():
    nodes, pins = [l4s("a", 4)], {"minStages": 2}
    both = planned(nodes, placement=pins)
    assert len(both.stages) == 2
    two = planned(nodes, replicas=2)
    left = planned(nodes, 2, two, options=holding(pods=[gpu_pod("train", "a")]), replicas=2)
    assert left.stages == two.stages[:1]


def test_a_lost_group_is_replaced_and_pins_hold():
    nodes = [node(name, "NVIDIA-L40S", 46068, 2) for name in "abc"]
    big = {"shape": shape_of(LLAMA_70B)}
    before = planned(nodes, **big)
    after = planned(nodes[1:], 2, before, **big)
    assert [s.layers for s in after.stage_statuses] == [s.layers for s in before.stage_statuses]
    pinned = planned(nodes, placement={"nodes": {"c": {"layers": "0-39"}}}, **big)
    assert (pinned.stages[0]["node"], pinned.stages[0]["layers"]) == ("c", "0-39")
    with pytest.raises(
        NoFit, match=r"weights 131\.\d GiB.* 84\.5 GiB is usable on 1 group of 2 GPUs"
    ):
        planned(nodes[:1], **big)


def test_dra_groups_equal_cards_and_keeps_a_running_group_together():
    cards = [card(f"gpu-{n}", "NVIDIA L4", "23034Mi") for n in range(4)]
    slices = [resource_slice("a", *cards, card("gpu-4", "NVIDIA L40S", "46068Mi"))]
    nodes = with_slices([node("a")], slices)

    def groups(plan):
        return [[name[-1] for name in cards_of(s.resource)] for s in plan.stage_statuses]

    first = planned(nodes, options=holding(claims=[allocated_claim("train", "a", "gpu-0")]))
    assert groups(first) == [["1", "2"]]
    assert groups(planned(nodes, 2, first, replicas=2)) == [["1", "2"], ["0", "3"]]
    assert groups(planned(nodes, options=holding(first))) == [["0", "3"]]
    with pytest.raises(NoFit, match="its 5 free ones differ"):
        planned(nodes, 5, shape=shape_of(LLAMA_8B | {"num_key_value_heads": 32}))


def test_the_ranks_of_a_cpu_divide_its_memory():
    cpu = {"shape": shape_of(TINY), "placement": {"allowCPU": True}}
    (stage,) = planned([node("a")], **cpu).stage_statuses
    assert (stage.ranks, stage.memory_bytes, stage.resource) == (2, 32 << 30, "")
    with pytest.raises(NoFit, match=r"limits\.memory is too low for 2 processes"):
        planned([node("a")], worker={"resources": {"limits": {"memory": "300Mi"}}}, **cpu)


def test_what_cannot_be_divided_is_refused_before_any_pod():
    with pytest.raises(CakeError, match="cannot divide 8 KV heads among 12 ranks") as error:
        planned([l4s("a", 12)], 12)
    assert error.value.reason == "InvalidSpec"


def test_the_plan_says_when_other_ranks_would_be_faster():
    (hint,) = planned([l4s("a", 4)], 1).hints
    assert "as fast with placement.tensorParallel: 4" in hint
    assert "tensorParallel: 4" in planned([l4s("a", 4)], 2).hints[0]
    assert not planned([l4s("a", 4)], 4).hints
    assert not planned([l4s("a", 1), l4s("b", 1)], 1).hints
    assert not planned([l4s("a", 2)], 1, replicas=2).hints
    assert not planned([l4s("a", 2)], 1, shape=shape_of(TINY)).hints
    (hint,) = planned([l4s("a", 2)], 2, shape=shape_of(TINY)).hints
    assert "as fast without placement.tensorParallel" in hint
