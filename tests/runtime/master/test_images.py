from dataclasses import replace

import msgspec
import pytest

from cake_planner.errors import CakeError
from cake_planner.model import memory
from cake_planner.model.shape import VisionShape
from cake_planner.schema.feature_levels import FeatureLevel
from cake_runtime.link.messages import WorkerReport
from cake_runtime.master.images import with_images_if_possible
from cake_runtime.master.layout import ServingConfig, check_report, lay_out
from cake_runtime.master.placement import SplitHistory
from tests.runtime.fakes import SHAPE
from tests.runtime.master.test_layout import ALONE, HALVES, LOAD, NEEDED, card, need

TOWER = VisionShape(weights=10**7, activations=10**6)
SEEING = msgspec.structs.replace(SHAPE, vision=TOWER)
WITH_IMAGES = replace(LOAD, images=True)
FOR_TEXT = need(HALVES[0], NEEDED)
FOR_IMAGES = FOR_TEXT + memory.vision_bytes(SEEING, WITH_IMAGES)


def laid_out(free=FOR_IMAGES, shape=SEEING, level=FeatureLevel.ADAPTERS, lacking="", ranks=1):
    devices = {"a": card("a", free), "b": card("b")}
    levels = {"a": FeatureLevel.ADAPTERS, "b": level}
    ranked = devices | {"b": msgspec.structs.replace(devices["b"], ranks=ranks)}
    reports = {
        name: WorkerReport(name, SHAPE if name == lacking else shape, d, feature_level=levels[name])
        for name, d in ranked.items()
    }
    return with_images_if_possible(
        lambda config, history: lay_out(config, ALONE, devices, history),
        ServingConfig(shape, WITH_IMAGES),
        SplitHistory(),
        reports,
    )


def test_the_first_stage_gets_the_tower_if_it_has_room():
    layout = laid_out(lacking="b")
    assert (layout.workload.images, layout.limits.images, layout.without_images) == (True, True, "")


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        ({"free": FOR_IMAGES - 1}, "tower needs 0.02 GiB more"),
        ({"level": FeatureLevel.SPECULATION}, "older release runs on b"),
        ({"ranks": 2}, "tensor parallelism"),
        ({"lacking": "a"}, "bundle of a"),
        (
            {"shape": msgspec.structs.replace(SHAPE, vision=VisionShape(1, 1, layers=7))},
            "first 7 layers",
        ),
    ],
)
def test_the_same_split_serves_text_and_says_why(obstacle, cause):
    layout = laid_out(**obstacle)
    assert not (layout.workload.images or layout.limits.images)
    assert cause in layout.without_images
    assert layout.hops == laid_out().hops


def test_a_split_without_room_for_text_is_still_refused():
    with pytest.raises(CakeError, match="move layers"):
        laid_out(FOR_TEXT - 1)


def test_a_worker_without_the_tower_has_the_same_model():
    text = msgspec.structs.replace(SHAPE, caches=(SHAPE.cache_at(0),))
    seeing = msgspec.structs.replace(text, vision=TOWER)
    check_report(WorkerReport("a", text, card("a"), feature_level=5), seeing)
    check_report(WorkerReport("a", text, card("a"), feature_level=6), seeing)
