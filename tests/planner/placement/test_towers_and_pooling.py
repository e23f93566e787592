"""Plans for a model with a vision tower, for adapters, and for a model that generates no text."""

import random
from dataclasses import replace

import pytest
from msgspec import structs

from cake_planner.errors import CakeError
from cake_planner.inventory.occupancy import gpu_occupancy
from cake_planner.model import memory
from cake_planner.model.memory import GIB
from cake_planner.model.shape import PoolingShape, VisionShape
from cake_planner.placement.cluster import NoFit, plan_cluster
from cake_planner.placement.split import plan
from cake_planner.schema.spec import parse_spec
from tests.planner.placement.test_split import BIG, check_sound, gpu
from tests.planner.samples import LLAMA_1B, LLAMA_8B, node, shape_of

TEXT = shape_of(LLAMA_8B)
TOWER = VisionShape(GIB, 0, layers=4)
SHAPE = structs.replace(TEXT, vision=TOWER)
EMBEDDER = structs.replace(shape_of(LLAMA_1B), pooling=PoolingShape("embed", 2048))


def planned(shape, *mebibytes, previous=(), adapter_weights=0, **spec):
    nodes = [node(f"n{i}", "NVIDIA-H100", size) for i, size in enumerate(mebibytes) if size]
    spec = parse_spec({"model": {"id": "example/model"}, "context": 4096} | spec)
    return plan_cluster(spec, shape, nodes, previous, name="chat", adapter_weights=adapter_weights)


def towers(result):
    return [stage.vision_bytes for stage in result.stage_statuses]


def split_of(result):
    return [(stage.node, stage.layers) for stage in result.stage_statuses]


def test_a_new_plan_takes_another_device_for_the_tower_and_a_running_one_does_not():
    assert towers(planned(SHAPE, 19456, 19456)) == [2 * GIB, 0]
    old = planned(TEXT, 19456, 19456)
    kept = planned(SHAPE, 19456, 19456, previous=old.stage_statuses)
    assert (split_of(kept), towers(kept)) == (split_of(old), [0])
    assert "no room for the vision tower (2.00 GiB on n0)" in kept.notes[0]


def test_a_running_first_stage_with_too_few_layers_stays_too():
    pins = {"nodes": {"n0": {"layers": "0-2"}}}
    old = planned(TEXT, 24576, 24576, placement=pins)
    kept = planned(SHAPE, 24576, 24576, previous=old.stage_statuses, placement=pins)
    assert (split_of(kept), kept.missing_towers) == (split_of(old), 1)
    with pytest.raises(
        NoFit, match=r"tower of 2.00 GiB beside at least 4 of them unless .*--no-im"
    ):
        planned(SHAPE, 24576, 24576, placement=pins)


def test_a_no_fit_names_the_tower_and_the_way_to_do_without_it():
    with pytest.raises(NoFit, match=r"vision tower 2.00 GiB.*no images \(--no-images in master"):
        planned(SHAPE, 19456)
    for spec in {"master": {"args": ["--no-images"]}}, {}:
        result = planned(SHAPE if spec else TEXT, 19456, **spec)
        assert (towers(result), result.notes) == ([0], [])


def test_after_a_loss_the_tower_goes_only_if_the_model_would_not_fit_with_it():
    old = planned(SHAPE, 19456, 19456, 12288).stage_statuses
    assert towers(planned(SHAPE, 19456, 0, 12288, previous=old))[0]
    assert towers(planned(SHAPE, 19456, previous=old)) == [0]


def test_a_tower_costs_no_replica():
    result = planned(SHAPE, 24576, 19456, replicas=2)
    assert (towers(result), result.missing_towers) == ([2 * GIB, 0], 1)


@pytest.mark.parametrize("objective", ["latency", "throughput"])
def test_a_large_fleet_whose_fast_devices_cannot_hold_the_tower_leads_with_a_slow_one(objective):
    draw = random.Random(1).uniform
    devices = [gpu(f"fast-{n}", draw(14, 16), draw(2000, 3000)) for n in range(80)]
    shape = structs.replace(BIG, vision=VisionShape(6 * GIB, 0, layers=4))
    load = replace(memory.workload(shape), images=True)
    result = plan(shape, load, [*devices, gpu("slow", 40, 300)], objective)
    check_sound(result, shape, load, 1)
    assert result.stages[0].device.node == "slow" and len(result.stages) <= 13


def test_a_new_plan_counts_adapters():
    assert len(planned(TEXT, 19456, 19456, adapter_weights=GIB // 32).workers) == 2
    with pytest.raises(NoFit, match=r"adapters 2.00 GiB.*fit with no adapters"):
        planned(TEXT, 19456, adapter_weights=GIB // 32)


def test_an_embedder_can_leave_every_gpu_to_others():
    (stage,) = planned(EMBEDDER, 24576, placement={"cpuOnly": True}).stage_statuses
    assert (stage.node, stage.product, stage.resource) == ("n0", "CPU", "")
    assert "placement.cpuOnly: true leaves" in planned(EMBEDDER, 81920).hints[0]


def test_an_embedder_shares_a_time_sliced_gpu():
    sliced = {"nvidia.com/gpu.sharing-strategy": "time-slicing", "nvidia.com/gpu.replicas": "2"}
    nodes = [node("n", "NVIDIA-L4-SHARED", 24576, labels=sliced, offers={"nvidia.com/gpu": "2"})]
    plans = []
    for name, shape, part in ("chat", TEXT, "19Gi"), ("embed", EMBEDDER, "5Gi"):
        placement = {"nodes": {"n": {"memory": part}}}
        spec = {"model": {"id": "example/model"}, "context": 4096, "placement": placement}
        metadata = {"name": name, "namespace": "ml", "creationTimestamp": str(len(plans))}
        held = gpu_occupancy([], plans, [], ("ml", name))
        result = plan_cluster(parse_spec(spec), shape, nodes, name=name, held=held)
        plans.append(({"metadata": metadata, "spec": spec}, result.stage_statuses))
    assert sum(stage.used_bytes for _, (stage,) in plans) < 24 * GIB


def test_an_embedder_is_promised_no_faster_stream_and_refuses_ranks():
    nodes, spec = [node("n", "NVIDIA-L4", 24576, 4)], {"model": {"id": "example/model"}}
    assert not plan_cluster(parse_spec(spec), EMBEDDER, nodes, name="embed").hints
    with pytest.raises(CakeError, match="tensor parallelism cannot divide an embedding"):
        planned(EMBEDDER, 24576, placement={"tensorParallel": 2})


def test_a_slow_device_that_alone_holds_the_tower_gets_few_layers_in_a_large_fleet():
    shape = structs.replace(BIG, vision=VisionShape(8 * GIB, 0, layers=4))
    load = replace(memory.workload(shape), images=True)
    fast = [gpu(f"n{index}", 16 + index / 100, 3000) for index in range(20)]
    result = plan(shape, load, [*fast, gpu("slow", 200, 100)])
    check_sound(result, shape, load, 1)
    assert (result.stages[0].device.node, len(result.stages[0].layers)) == ("slow", 4)
