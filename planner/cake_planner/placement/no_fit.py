"""Says why a model does not fit on some devices, and with which settings it would."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from cake_planner.errors import CakeError
from cake_planner.inventory.devices import Device
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.memory import Workload, gib
from cake_planner.model.shape import LayerShape, ModelShape
from cake_planner.model.tensor_parallel import check_divisible
from cake_planner.placement.candidates import fitting_candidates, search_over, shortlist_of
from cake_planner.placement.estimates import draft_memory, shape_on
from cake_planner.schema.spec import NO_IMAGES

WITHOUT_IMAGES = f"{NO_IMAGES} in master.args"
_VARIANT_GROWTH = 1.03
"""A variant of 4 bits or more takes at most this multiple of its file size in memory."""


def why_no_fit(
    shape: ModelShape, workload: Workload, devices: Sequence[Device], stages: int
) -> str:
    shortlist = shortlist_of(devices, shape.layer_count)
    ranks = max((device.ranks for device in devices), default=1)
    whole = [LayerRange(0, shape.layer_count - 1)]
    if stages > shape.layer_count:
        return (
            f"{stages} stages were asked for, but the model has {shape.layer_count} layers; "
            f"ask for at most {shape.layer_count}"
        )

    def fits(
        context: int,
        concurrency: int,
        least: int = stages,
        of: ModelShape = shape,
        on: Sequence[Device] = shortlist,
        **changes: Any,
    ) -> object:
        smaller = replace(workload, context=context, concurrency=concurrency, **changes)
        try:
            check_divisible(of, smaller, ranks)
        except CakeError:
            return False
        search = search_over(on, shape.layer_count, least)
        return fitting_candidates(of, smaller, on, whole[0], search)

    context, concurrency = workload.context, workload.concurrency
    fewer = _largest(stages - 1, lambda n: fits(context, concurrency, n))
    remedies = [f"minStages {fewer}"] if fewer else []
    draft = sum(draft_memory(shape, device, workload) for device in shortlist)
    if draft and fits(context, concurrency, on=[replace(d, draft=None) for d in shortlist]):
        remedies.append("no draft model")
    if (tower := memory.vision_bytes(shape, workload)) and fits(context, concurrency, images=False):
        remedies.append(f"no images ({WITHOUT_IMAGES})")
    if (adapters := workload.adapter_weights) and fits(context, concurrency, adapter_weights=0):
        remedies.append("no adapters")
    if most := _largest(concurrency, lambda n: fits(context, n)):
        remedies.append(f"concurrency {most}")
    if most := _largest(context, lambda n: fits(n, concurrency)):
        remedies.append(f"context {most}")
    elif most := _largest(context, lambda n: fits(n, 1)):
        remedies.append(f"context {most} with concurrency 1")
    if workload.dtype == "float32" and fits(context, concurrency, dtype="bfloat16"):
        remedies.append("dtype bfloat16")
    if shape.caches and not shape.is_encoder and fits(context, concurrency, kv_cache_dtype="int8"):
        remedies.append("kvCacheDtype int8")
    narrower = () if shape.format else ("int8", "int4")
    if bits := next((b for b in narrower if fits(context, concurrency, quantization=b)), ""):
        remedies.append(f"quantization {bits}")
    if shape.has_experts and fits(context, concurrency, expert_offload=True):
        remedies.append("expertOffload")
    weights = memory.weight_bytes(shape, replace(workload, images=False, adapter_weights=0), whole)
    for name, size in shape.smaller_variants:
        if fits(
            context, concurrency, of=_scaled(shape, workload, size * _VARIANT_GROWTH / weights)
        ):
            remedies.append(f"the variant {name} ({gib(size)})")
            break

    own = shape_on(shape, ranks)
    weights = ranks * memory.weight_bytes(own, workload, whole)
    cache = ranks * memory.kv_cache_bytes(own, workload, whole, memory.needed_blocks(workload))
    activations = ranks * memory.activation_bytes(own, workload, whole)
    draft *= ranks  # All ranks hold equal shares, so the others cannot use what the first lacks.
    needed = weights + cache + activations + draft
    adapters *= memory.DTYPE_BYTES[workload.dtype] * shape.layer_count * ranks
    weights -= ranks * tower + adapters
    extras = {"draft model": draft, "vision tower": ranks * tower, "adapters": adapters}
    available = sum(device.usable_bytes * device.ranks for device in devices)
    message = (
        f"the model needs {gib(needed)} (weights {gib(weights)}, KV cache {gib(cache)} for "
        f"context {context} and concurrency {concurrency}, activations {gib(activations)}"
        f"{''.join(f', {name} {gib(size)}' for name, size in extras.items() if size)}), and "
    )
    if not devices:
        return f"{message}no device is usable"
    message += f"{gib(available)} is usable on {count_of(devices)}"
    if workload.expert_offload:
        message += f", with {gib(sum(d.host_bytes for d in devices))} on their hosts for experts"
    if len(devices) < stages:
        message += f", fewer than the {stages} stages that minStages asks for"
    elif fewer:
        message += f", which cannot form the {stages} stages that minStages asks for"
    elif available >= needed:
        message += ", but layers cannot be divided and each stage has activations of its own"
        message += ", and the draft model must fit beside a stage" * bool(draft)
        message += ", and the first stage holds the whole vision tower" * bool(tower)
    if remedies:
        return f"{message}; it would fit with {', or with '.join(remedies)}"
    remedy = "add devices or use a smaller model"
    return f"{message}; no smaller context, concurrency or quantization fits, so {remedy}"


def count_of(devices: Sequence[Device]) -> str:
    plural, ranks = "s" * (len(devices) != 1), max((d.ranks for d in devices), default=1)
    if ranks == 1:
        return f"{len(devices)} device{plural}"
    unit = "ranks" if any(device.kind == "cpu" for device in devices) else "GPUs"
    return f"{len(devices)} group{plural} of {ranks} {unit}"


def _scaled(shape: ModelShape, workload: Workload, factor: float) -> ModelShape:
    """Estimates another quantisation of the model, in which all weights shrink alike."""

    def scaled(layer: LayerShape) -> LayerShape:
        size = round(factor * memory.shape_bytes(layer, workload))
        experts = layer.experts and scaled(layer.experts)
        return LayerShape(0, 0, 0, size, layer.idle_share, layer.state_size, experts)

    return structs.replace(
        shape,
        layer=scaled(shape.layer),
        other_kinds=tuple(map(scaled, shape.other_kinds)),
        packed_embedding=round(factor * memory.vocabulary_bytes(shape, workload, embedding=True)),
        packed_head=round(factor * memory.vocabulary_bytes(shape, workload)),
    )


def _largest(limit: int, works: Callable[[int], object]) -> int:
    """The largest number from 1 to `limit` that works, or 0. Every smaller number must work too."""
    return bisect_left(range(1, limit + 1), True, key=lambda number: not works(number))
