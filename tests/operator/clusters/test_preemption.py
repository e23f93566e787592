"""Who gives way. The model needs one GPU of 24 GiB, or two with `minStages`."""

from cake_operator.clusters import planning, preemption
from cake_operator.clusters.planning import PlanInputs
from cake_planner.inventory.occupancy import GpuOccupancy, GpuReservation
from tests.operator.samples import SHAPE, node, stored
from tests.planner.placement.test_context import EIGHT_B
from tests.planner.placement.test_draft import DRAFT

LARGE, SMALL = 24576, 6144


def find(gpus, idle, stages=1, kept_context=0, shape=SHAPE, draft=None):
    """`gpus` has the size and the holder of each node's GPU."""
    nodes = [node(f"node-{number}", size) for number, (size, _) in enumerate(gpus)]
    queues = {
        (f"node-{number}", "nvidia.com/gpu"): [GpuReservation(holder, 1)]
        for number, (_, holder) in enumerate(gpus)
        if holder
    }
    spec = stored(placement={"minStages": stages}).parsed_spec
    inputs = PlanInputs(
        "chat",
        spec,
        shape,
        {},
        nodes,
        [],
        GpuOccupancy(queues),
        context=kept_context,
        draft=draft,
        draft_is_optional=True,
    )
    found = preemption.find(inputs, idle, planning.plan)
    return found and (found.holders, sorted(stage.node for stage in found.nominated))


def test_nobody_gives_way_while_a_gpu_is_free_or_if_nothing_would_fit():
    assert find([(LARGE, "a"), (LARGE, None)], ["a"]) is None
    assert find([(SMALL, "a"), (SMALL, "b")], ["a", "b"]) is None


def test_the_longest_idle_go_first_and_only_as_many_as_are_needed():
    gpus = [(LARGE, "a"), (LARGE, "b"), (LARGE, "c")]
    assert find(gpus, ["b", "c", "a"]) == (["b"], ["node-1"])
    assert find(gpus, ["b", "c", "a"], stages=2) == (["b", "c"], ["node-1", "node-2"])


def test_one_whose_gpu_would_not_help_is_spared():
    assert find([(SMALL, "a"), (LARGE, "b")], ["a", "b"]) == (["b"], ["node-1"])


def test_nobody_gives_way_if_a_busy_holder_is_needed_too():
    assert find([(LARGE, "a"), (LARGE, "busy")], ["a"], stages=2) == (["a", "busy"], [])


def test_it_waits_for_a_cluster_rather_than_for_a_job():
    gpus = [(LARGE, "CakeJob ml/a"), (LARGE, "CakeCluster ml/b")]
    assert find(gpus, []) == (["CakeCluster ml/b"], [])


def test_an_idle_cluster_gives_way_before_the_context_shrinks():
    gpus, shape = [(LARGE, "a"), (LARGE, None)], EIGHT_B
    assert find(gpus, ["a"], kept_context=131072, shape=shape) == (["a"], ["node-0", "node-1"])
    assert find(gpus, [], kept_context=131072, shape=shape) is None


def test_an_idle_cluster_gives_way_before_the_draft_model_is_left_out():
    gpus = [(LARGE, "a"), (20480, None)]
    assert find(gpus, ["a"], draft=DRAFT) == (["a"], ["node-0"])
    assert find(gpus, [], draft=DRAFT) is None


def test_a_stage_of_two_ranks_takes_both_gpus_of_a_node():
    held = GpuOccupancy({("twins", "nvidia.com/gpu"): [GpuReservation(n, 1) for n in "ab"]})
    spec = stored(placement={"tensorParallel": 2}).parsed_spec
    inputs = PlanInputs("chat", spec, SHAPE, {}, [node("twins", LARGE, 2)], [], held)
    assert preemption.find(inputs, ["a"], planning.plan) == preemption.Preemption(["a", "b"], [])
    (stage,) = preemption.find(inputs, ["a", "b"], planning.plan).nominated
    assert stage.ranks == 2
