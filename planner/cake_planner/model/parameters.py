"""A checkpoint's parameters under transformers' names, whatever tensors they are packed into."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.families import canonical_name, text_config
from cake_planner.model.formats import (
    EXPERT_STACKS,
    FLOATS,
    KEPT_IN_FLOATS,
    PackedLinear,
    QuantFormat,
    Shape,
    format_of,
    packed_weight,
    unreadable,
)
from cake_planner.model.ggml import BLOCK_TYPES, widening_notes
from cake_planner.model.gguf.latent import JOINED, KEYS, joined_shape, latent_halves
from cake_planner.model.layouts import matrix_bytes

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
SCORE = "score.weight"
"""The last matrix of a reranker's head."""

_MATRIX = re.compile(r".*\.weight|.*\.experts\.\w+_proj")
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_ACTIVATION_SCALES = ".input_scale", ".input_global_scale", ".input_zero_point"
"""These are ignored, since only weights are quantised."""
_WIDENED_GPTQ = (
    "GPTQ codes of 2 or 3 bits are widened to 4, so they take 5 bits per weight in memory; "
    "a 4-bit checkpoint takes the same memory and is more accurate"
)


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    packed_bytes: int = 0
    """Its size in memory if it stays quantised there, and 0 if it is held in floats."""
    layout: str = ""


@dataclass(frozen=True)
class Parameters:
    by_name: dict[str, Parameter]
    dtype: str
    """The float type that the model was saved for."""
    format: str
    """The name of the checkpoint's quantisation, or empty for none."""
    notes: tuple[str, ...] = ()
    """What a plan should tell the user, such as the cost of a format that is widened on load."""

    @property
    def layouts(self) -> dict[str, str]:
        """The layout of each parameter that stays quantised."""
        return {name: own.layout for name, own in self.by_name.items() if own.layout}


def parameters_of(checkpoint: Checkpoint) -> Parameters:
    config = text_config(checkpoint.config)
    format = format_of(config)
    tensors = {
        canonical: t
        for name, t in checkpoint.tensors.items()
        if (canonical := canonical_name(name)) and not canonical.endswith(_ACTIVATION_SCALES)
    }
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    packed = dict(_packed_weights(format, config, shapes)) if format else {}
    if EMBEDDING in packed and packed[EMBEDDING].format.act_order:
        raise unreadable("the checkpoint's embedding is quantised with act-order")
    wanted = {name: own for linear in packed.values() for name, own in linear.dtypes.items()}
    by_name, ggml_weights = {}, Counter[str]()
    for name, tensor in tensors.items():
        if block := BLOCK_TYPES.get(tensor.dtype):
            rows, columns = math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])
            size = matrix_bytes(block.layout, rows, columns)
            by_name[name] = _quantised(name, tensor.shape, size, block.layout)
            ggml_weights[tensor.dtype] += rows * columns * bool(by_name[name].layout)
        elif tensor.dtype not in wanted.get(name, FLOATS):
            raise unreadable(f"{name!r:.100} is stored as {tensor.dtype}")
        elif name not in wanted:
            by_name[name] = Parameter(tensor.shape)
    for name, linear in packed.items():
        by_name[name] = _quantised(name, linear.shape, linear.memory_bytes, linear.format.kind)
    widened = format and any(own.bits < 4 for own in (format, *format.others))
    return Parameters(
        _with_joined_latents(by_name),
        _DTYPES.get(tensors[EMBEDDING].dtype if EMBEDDING in tensors else "", "bfloat16"),
        "gguf" if ggml_weights else format.name if format else "",
        (_WIDENED_GPTQ,) if widened else widening_notes(+ggml_weights),
    )


def is_matrix(name: str) -> bool:
    """Whether a multidimensional tensor of this name may be quantised in memory."""
    kept = name.removesuffix(".weight").endswith(KEPT_IN_FLOATS)
    return not kept and bool(_MATRIX.fullmatch(name))


def _with_joined_latents(by_name: dict[str, Parameter]) -> dict[str, Parameter]:
    for name in [keys.replace(KEYS, JOINED) for keys in by_name if keys.endswith(KEYS)]:
        halves = {half: by_name.pop(half).shape for half in latent_halves(name) if half in by_name}
        if shape := joined_shape(name, halves.get):
            by_name.setdefault(name, Parameter(shape))
    return by_name


def _quantised(name: str, shape: Shape, size: int, layout: str) -> Parameter:
    kept = len(shape) > 1 and is_matrix(name)
    return Parameter(shape, size, layout) if kept else Parameter(shape)


def _packed_weights(
    format: QuantFormat, config: Mapping[str, Any], shapes: Mapping[str, Shape]
) -> Iterator[tuple[str, PackedLinear]]:
    for module in dict.fromkeys(name.rpartition(".")[0] for name in shapes):
        if f"{module}.pre_quant_scale" in shapes:
            raise unreadable(f"{module!r:.100} scales its inputs by a pre_quant_scale")
        for last in EXPERT_STACKS if module.endswith(".experts") else ("weight",):
            if linear := packed_weight(format, f"{module}.{last}", shapes.get):
                hidden = linear.shape[1] if last == "down_proj" else linear.columns
                if linear.experts and hidden != config.get("hidden_size", hidden):
                    raise unreadable(f"the experts of {module!r:.100} are quantised and transposed")
                yield f"{module}.{last}", linear
