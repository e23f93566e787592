"""Lays out a route with the model's vision tower where it can, and else for text alone. Pure."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace

from cake_planner.errors import CakeError
from cake_planner.model.memory import gib, vision_bytes
from cake_planner.schema.feature_levels import FeatureLevel
from cake_runtime.link.messages import WorkerReport
from cake_runtime.master.layout import NO_ROOM, RouteLayout, ServingConfig
from cake_runtime.master.placement import SplitHistory

LayOut = Callable[[ServingConfig, SplitHistory], RouteLayout]


def with_images_if_possible(
    lay_out: LayOut,
    config: ServingConfig,
    history: SplitHistory,
    reports: Mapping[str, WorkerReport],
) -> RouteLayout:
    """A cluster that served text before its runtime knew images must go on doing so."""
    if not config.workload.images:
        return lay_out(config, history)
    try:
        obstacle = _obstacle(config, lay_out(config, deepcopy(history)), reports)
    except CakeError as error:
        if error.reason not in NO_ROOM:
            raise
        obstacle = (
            f"the vision tower needs {gib(vision_bytes(config.shape, config.workload))} more on "
            "the first stage; give that stage fewer layers or more memory, or lower context or "
            "concurrency"
        )
    workload = replace(config.workload, images=not obstacle)
    return replace(lay_out(replace(config, workload=workload), history), without_images=obstacle)


def _obstacle(
    config: ServingConfig, layout: RouteLayout, reports: Mapping[str, WorkerReport]
) -> str:
    assert config.shape.vision
    if older := [n for n in layout.hops if reports[n].feature_level < FeatureLevel.ADAPTERS]:
        return f"an older release runs on {', '.join(older)}; give every worker the master's"
    if any(reports[name].device.ranks > 1 for name in layout.hops):
        return "tensor parallelism does not take them; leave it out"
    first, hops = next(iter(layout.hops.items()))
    if (own := reports[first].shape) and not own.vision:
        return f"the bundle of {first} lacks the vision tower; make it again with `cake split`"
    if len(hops[0].layers) < (least := config.shape.vision.layers):
        return f"an image's features enter the first {least} layers; give them all to {first}"
    return ""
