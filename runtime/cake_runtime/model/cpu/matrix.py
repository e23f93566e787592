"""Packs a weight matrix into the panels that matmul.h reads."""

import ctypes
from itertools import pairwise, zip_longest

import torch
from torch import Tensor
from torch.nn import functional

from cake_planner.model.layouts import GROUPED, matrix_bytes
from cake_runtime.model.cpu import grouped
from cake_runtime.model.cpu.huge_pages import HugePages
from cake_runtime.model.cpu.lora import layout_of
from cake_runtime.model.cpu.structures import (
    KINDS,
    CEmbedCall,
    CLinear,
    CMatrix,
    CMultiplyCall,
    CSlice,
)
from cake_runtime.model.decoder import Lora
from cake_runtime.model.formats.matrix import Reordered, SideBySide
from cake_runtime.model.matrix import Matrix
from cake_runtime.model.quantize import GROUP, int4_groups
from cake_runtime.model.weights import MatrixSource

_BAND = 64
_MEMORY = HugePages()
_CPU = torch.device("cpu")


class PackedMatrix(Matrix):
    """A matrix of narrow weights, with float32 inputs and outputs.

    With `integer`, matmuls of integer codes round their inputs to 8 bits; see integer.h.
    """

    def __init__(
        self,
        library: ctypes.CDLL,
        source: MatrixSource,
        kind: torch.dtype | str,
        integer: bool = False,
    ) -> None:
        super().__init__()
        self._grouped = GROUPED.get(str(kind))
        if self._grouped:
            int4_groups(source.name, source.columns)
        self._library, self._kind = library, kind
        self._panel: int = library.cake_panel()
        padding = -source.rows % _BAND
        height = source.rows + padding
        scaled_rows = kind == "int8" or (self._grouped and self._grouped.scale == "e4m3")
        if isinstance(kind, str):
            columns = source.columns + (-source.columns % GROUP if kind == "int8" else 0)
            panel_bytes = self._panel * (matrix_bytes(kind, 1, columns) - 4 * bool(scaled_rows))
        else:
            panel_bytes = self._panel * source.columns * kind.itemsize
        self._panels = _MEMORY.allocate(height // self._panel * panel_bytes).view(-1, panel_bytes)
        self._scales = torch.empty(height) if scaled_rows else None
        self._bias = None
        if source.bias is not None:
            self._bias = functional.pad(source.bias.float(), (0, padding))
        if isinstance(kind, str):
            for rows, fields in source.coded(kind, _CPU):
                packed = self._pack(rows.start, *map(_whole_bands, fields))
                first = rows.start // self._panel
                self._panels[first : first + len(packed)] = packed
        else:
            for rows, slab in source.slabs():
                self._store_floats(rows.start, _whole_bands(slab.to(kind)))
        self.layout = CMatrix(
            panels=self._panels,
            scales=self._scales,
            bias=self._bias,
            layout=self._grouped and grouped.describe(self._grouped),
            panel_bytes=panel_bytes,
            kind=grouped.kind_of(self._grouped) if self._grouped else KINDS[kind],
            outputs=source.rows,
            inputs=source.columns,
            integer=integer and (kind == "int8" or bool(self._grouped)),
        )
        self._linear = linear_of(self)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.float().contiguous()
        outputs = torch.empty(*inputs.shape[:-1], self.layout.outputs)
        rows = inputs.numel() // self.layout.inputs
        CMultiplyCall(linear=self._linear, x=inputs, y=outputs, rows=rows).run(self._library)
        return outputs

    def rows(self, indices: Tensor) -> Tensor:
        tokens = indices.int().contiguous()
        outputs = torch.empty(*tokens.shape, self.layout.inputs)
        call = CEmbedCall(matrix=self.layout, tokens=tokens, y=outputs, rows=tokens.numel())
        call.run(self._library)
        return outputs

    def _store_floats(self, first_row: int, weights: Tensor) -> None:
        """Transposes a slab straight into its panels, so that each weight is copied once."""
        # bfloat16 interleaves two vectors; see `weights_at` in matmul.h.
        vectors = 2 if weights.dtype == torch.bfloat16 else 1
        lanes, count = self._library.cake_lanes(), len(weights) // self._panel
        source = weights.view(count, -1, vectors, lanes, weights.shape[1])
        panels = self._panels[first_row // self._panel :][:count].view(weights.dtype)
        target = panels.view(count, weights.shape[1], -1, lanes, vectors)
        for vector in range(vectors):
            target[..., vector] = source[:, :, vector].permute(0, 3, 1, 2)

    def _pack(self, first_row: int, weights: Tensor, *factors: Tensor) -> Tensor:
        """Packs a slab of codes, with their scales and offsets, into panels."""
        if self._scales is not None:
            self._scales[first_row : first_row + len(weights)] = factors[-1].flatten()
            factors = factors[:-1]
        if self._grouped:
            return grouped.pack(self._grouped, self._panel, weights, factors)
        if self._kind == "fp8":
            return torch.cat([self._by_panel(field) for field in (weights, *factors)], 1)
        int8 = functional.pad(weights, (0, -weights.shape[1] % GROUP))
        return self._by_panel(int8.view(torch.int32))

    def _by_panel(self, rows: Tensor) -> Tensor:
        return grouped.by_panel(rows, self._panel).flatten(1).view(torch.uint8)


def linear_of(matrix: Matrix, experts: int = 1, lora: Lora | None = None) -> CLinear:
    """Describes a CPU matrix, or a stack of experts, for the grouped matmul in linear.h."""
    rows = [_slices(matrix, expert, experts) for expert in range(experts)]
    for row in rows:
        for before, after in pairwise(row):
            after.column = before.column + before.outputs
    passes = list(zip_longest(*rows, fillvalue=CSlice()))
    return CLinear(
        slices=[piece for one_pass in passes for piece in one_pass],
        lora=layout_of(lora),
        passes=len(passes),
        experts=experts,
        inputs=rows[0][0].targets["matrix"].inputs,
        outputs=sum(piece.outputs for piece in rows[0]),
    )


def _slices(matrix: Matrix, expert: int, experts: int) -> list[CSlice]:
    if isinstance(matrix, SideBySide):
        if experts > 1 and not matrix.stacks:
            return _slices(matrix.matrices[expert], 0, 1)
        return [piece for part in matrix.matrices for piece in _slices(part, expert, experts)]
    order = None
    if isinstance(matrix, Reordered):
        order = matrix.orders[expert]
        matrix = matrix.matrix
    assert isinstance(matrix, PackedMatrix)
    outputs = matrix.layout.outputs // experts
    return [CSlice(matrix=matrix.layout, order=order, first=expert * outputs, outputs=outputs)]


def _whole_bands(rows: Tensor) -> Tensor:
    if padding := -len(rows) % _BAND:
        rows = functional.pad(rows, (0, 0) * (rows.dim() - 1) + (0, padding))
    return rows.contiguous()
