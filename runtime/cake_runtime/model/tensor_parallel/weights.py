"""Presents a rank's share of a checkpoint as if it were the whole checkpoint.

A block's first matrices are cut by rows, and its last by columns. Each rank then computes a part
of the block's output, and the parts add up to the whole. Codes are cut, and never rounded again.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cake_planner.errors import CakeError
from cake_planner.model.layouts import FP8_GROUP, GROUPED
from cake_runtime.model.formats.linears import CPU, StoredLinear, stored_linear
from cake_runtime.model.quantize import Coded
from cake_runtime.model.tensor_parallel.shard import Shard
from cake_runtime.model.weights import Weights, linear_parts

_DOWN = "down_proj", "c_proj", "output_linear", "w2"
CUT_BY_COLUMNS = "o_proj", *_DOWN

_FLOAT_UNIT = 16
"""Bands of floats are multiples of this where possible, which keeps their rows aligned."""


class Cut(NamedTuple):
    """The parts that a rank takes of a module's weight. None stands for all."""

    rows: Sequence[range] | None = None
    columns: range | None = None

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        return sum(map(len, self.rows or [range(rows)])), len(self.columns or range(columns))

    def own_rows(self, whole: Tensor) -> Tensor:
        return torch.cat([whole[run.start : run.stop] for run in self.rows]) if self.rows else whole

    def own_columns(self, whole: Tensor) -> Tensor:
        return whole[:, self.columns.start : self.columns.stop] if self.columns else whole


class ShardedWeights:
    """Stacks of experts pass through whole. `model.experts` cuts them once they are unstacked."""

    def __init__(self, whole: Weights, shard: Shard, quantization: str) -> None:
        self._whole, self._shard, self._quantization = whole, shard, quantization
        self._bands: dict[str, range] = {}

    def over(self, whole: Weights) -> "ShardedWeights":
        return ShardedWeights(whole, self._shard, self._quantization)

    def shape(self, name: str) -> tuple[int, ...] | None:
        if not (shape := self._whole.shape(name)):
            return shape
        rows, columns = self._cut(name)
        if rows:
            return sum(map(len, rows)), *shape[1:]
        return (shape[0], len(columns)) if columns and len(shape) == 2 else shape

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        rows, columns = cut = self._cut(name)
        if rows and stop is None:  # Some formats can read a small tensor only as a whole.
            return cut.own_rows(self._whole.read(name))[start:]
        if rows and stop is not None:
            runs = _runs(rows, start, stop)
            return torch.cat([self._whole.read(name, run.start, run.stop) for run in runs])
        tensor = self._whole.read(name, start, stop)
        if columns and name.endswith(".bias"):  # The sum over the ranks must include it once.
            return torch.zeros_like(tensor) if self._shard.rank else tensor
        return cut.own_columns(tensor)

    def linear(self, name: str) -> StoredLinear | None:
        linear, cut = stored_linear(self._whole, name), self._cut(name)
        return _CutLinear(name, linear, cut) if linear and any(cut) else linear

    def cut_of(self, module: str) -> Cut:
        """How a linear module of the stock model is cut, even if it is stored in two halves."""
        first, *others = (f"{name}.weight" for name in linear_parts(self._whole, module))
        cut = self._cut(first)
        if others and cut.rows and (shape := self._whole.shape(first)):
            return Cut([cut.rows[0], _shifted(cut.rows[0], shape[0])])
        return cut

    def _cut(self, name: str) -> Cut:
        weight = re.sub(r"\.bias$", ".weight", name)
        owner, _, module = weight.removesuffix(".weight").rpartition(".")
        shape, shard = self._whole.shape(weight), self._shard
        if shape and module in ("embed_tokens", "lm_head"):
            return Cut([shard.own_tokens(shape[0])])
        if not shape or not owner.startswith("model.layers.") or owner.endswith(".experts"):
            return Cut()
        layer, rows = int(owner.split(".")[2]), shape[0]
        heads, kv_heads = shard.own_heads(layer), shard.own_kv_heads(layer)
        match module:
            case "q_norm" | "k_norm" if len(shape) == 1:  # All heads share this weight.
                return Cut()
            case "q_proj" | "q_b_proj" | "kv_b_proj" | "q_norm" | "sinks":
                return Cut([_scaled(heads, rows // shard.heads)])
            case "k_proj" | "v_proj" | "k_norm":
                return Cut([_scaled(kv_heads, rows // shard.kv_heads[layer])])
            case "qkv_proj":
                values = shard.heads + shard.kv_heads[layer]
                fused = heads, _shifted(kv_heads, shard.heads), _shifted(kv_heads, values)
                return Cut(
                    [_scaled(own, rows // (values + shard.kv_heads[layer])) for own in fused]
                )
            case "o_proj":
                return Cut(columns=_scaled(heads, shape[1] // shard.heads))
            case "gate_proj" | "up_proj" | "c_fc" | "w1" | "w3":
                return Cut([self._band(owner, layer)])
            case "gate_up_proj" | "input_linear":
                band = self._band(owner, layer)
                return Cut([band, _shifted(band, rows // 2)])
        return Cut(columns=self._band(owner, layer) if module in _DOWN else None)

    def _band(self, mlp: str, layer: int) -> range:
        """An MLP is cut where the groups of its last matrix allow. All experts are cut alike."""
        mlp = re.sub(r"\.experts\.[0-9]+$", ".experts.0", mlp)
        if mlp not in self._bands:
            shapes = (
                (name, self._whole.shape(name)) for name in (f"{mlp}.{d}.weight" for d in _DOWN)
            )
            name, width = next((name, shape[1]) for name, shape in shapes if shape)
            linear = stored_linear(self._whole, name)
            group = _group(linear.kind if linear else self._quantization)
            unit = max(group, math.gcd(width, _FLOAT_UNIT))
            if -(-width // unit) < self._shard.ranks:
                raise _refusal(name, f"its {width} inputs are too few for a group of {unit} each")
            self._bands[mlp] = self._shard.own_band(layer, width, unit)
        return self._bands[mlp]


class _CutLinear(StoredLinear):
    def __init__(self, name: str, whole: StoredLinear, cut: Cut) -> None:
        self._linear, self.kind, self.order = whole, whole.kind, whole.order
        self._runs = cut.rows or [range(whole.rows)]
        self._span = span = cut.columns or range(whole.columns)
        self.rows, self.columns = sum(map(len, self._runs)), len(span)
        if cut.columns and whole.order is not None:
            raise _refusal(name, "act-order (desc_act) scatters the inputs of its groups")
        group = _group(self.kind)
        if any(edge % group for edge in {span.start, span.stop} - {whole.columns}):
            raise _refusal(name, f"a rank's {len(span)} inputs would split a group of {group}")

    def coded(self, start: int, stop: int, device: torch.device = CPU) -> Coded:
        # Whole rows are unpacked before they are cut, so fewer at a time keep a slab's size.
        height = -(-(stop - start) * self.columns // self._linear.columns)
        slabs = [
            self._own_columns(*self._linear.coded(first, min(first + height, run.stop), device))
            for run in _runs(self._runs, start, stop)
            for first in run[::height]
        ]
        return tuple(torch.cat(field) for field in zip(*slabs, strict=True))

    def release(self) -> None:
        self._linear.release()

    def _own_columns(self, codes: Tensor, *factors: Tensor) -> Coded:
        own = codes[:, self._span.start : self._span.stop].contiguous()
        return own, *map(self._own_factors, factors)

    def _own_factors(self, factors: Tensor) -> Tensor:
        if factors.dim() == 1:
            return factors
        inputs = FP8_GROUP if self.kind == "fp8" else self._linear.columns // factors.shape[1]
        return factors[:, self._span.start // inputs : -(-self._span.stop // inputs)]


def _group(kind: str) -> int:
    """The number of inputs that a layout must keep together."""
    if kind in GROUPED:
        return GROUPED[kind].column_multiple
    return FP8_GROUP if kind == "fp8" else 1


def _runs(rows: Sequence[range], start: int, stop: int) -> Iterator[range]:
    """Yields the whole matrix's rows that make up the rank's rows from `start` to `stop`."""
    for run in rows:
        if wanted := run[max(start, 0) : max(stop, 0)]:
            yield wanted
        start, stop = start - len(run), stop - len(run)


def _scaled(units: range, size: int) -> range:
    return range(units.start * size, units.stop * size)


def _shifted(run: range, offset: int) -> range:
    return range(run.start + offset, run.stop + offset)


def _refusal(name: str, cause: str) -> CakeError:
    return CakeError(
        f"tensor parallelism cannot divide {name}, because {cause}; use fewer ranks, or a "
        "checkpoint with another quantisation",
        "InvalidSpec",
    )
