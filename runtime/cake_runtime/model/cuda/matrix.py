"""The Triton counterparts of the matrices in `model.matrix`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from cake_planner.model.layouts import GROUPED
from cake_runtime.model.cuda import card, tiles
from cake_runtime.model.cuda.kernels import matmul
from cake_runtime.model.cuda.layouts import PackedWeights, WeightLayout, pack, unpack
from cake_runtime.model.formats.matrix import SideBySide
from cake_runtime.model.matrix import FloatMatrix, Matrix
from cake_runtime.model.weights import MatrixSource


class TritonMatrix(Matrix):
    kind = "none"

    def __init__(
        self, source: MatrixSource, device: torch.device, dtype: torch.dtype, kind: str = ""
    ) -> None:
        super().__init__()
        self.kind = kind or self.kind
        self.columns, self.dtype = source.columns, dtype
        if self.kind == "none":
            plain = FloatMatrix(source, device, dtype)
            self.packed = PackedWeights(WeightLayout.FLOAT, plain.weight, None, plain.bias)
        else:
            self.packed = pack(source, self.kind, device, dtype)
            if card.card_of(device, dtype).warpgroups:
                # Here only a batch larger than any warm-up needs this kernel, so compile it now.
                matmul.expand(self.packed, torch.empty(1, self.columns, device=device, dtype=dtype))

    @property
    def bias(self) -> Tensor | None:
        return self.packed.bias

    def forward(self, inputs: Tensor) -> Tensor:
        parts = self.parts(inputs.flatten(0, -2).contiguous())
        outputs = parts[0] if len(parts) == 1 else parts.sum(0).to(inputs.dtype)
        return outputs.view(*inputs.shape[:-1], outputs.shape[1])

    def parts(self, inputs: Tensor) -> Tensor:
        """Returns partial results [parts, rows, features], whose sum is the matmul's result."""
        packed = self.packed
        if not len(inputs):
            return inputs.new_empty((1, 0, len(packed.codes)))
        if tile := _tile(packed, inputs):
            return matmul.multiply(packed, inputs, tile)
        return matmul.multiply_expanded(packed, inputs, range(len(packed.codes)))[None]

    def rows(self, indices: Tensor) -> Tensor:
        if self.packed.layout == WeightLayout.FLOAT:
            return self.packed.codes[indices]
        if self.packed.grouped:  # Plain torch would take some thirty kernels.
            rows = self.packed.codes.new_empty((*indices.shape, self.columns), dtype=self.dtype)
            matmul.expand(self.packed, rows.view(-1, self.columns), indices=indices.contiguous())
            return rows
        return unpack(self.packed, indices, self.columns, self.dtype)


class TritonInt8Matrix(TritonMatrix):
    kind = "int8"


class TritonInt4Matrix(TritonMatrix):
    kind = "int4"


class TritonFp8Matrix(TritonMatrix):
    kind = "fp8"


TRITON_MATRICES: dict[str, Callable[[MatrixSource, torch.device, torch.dtype], TritonMatrix]] = {
    **{kind: partial(TritonMatrix, kind=kind) for kind in GROUPED},
    **{
        own.kind: own for own in (TritonMatrix, TritonInt8Matrix, TritonInt4Matrix, TritonFp8Matrix)
    },
}


def parts_of(matrix: Matrix, inputs: Tensor) -> Tensor:
    """Works like `TritonMatrix.parts`, but accepts any matrix."""
    if isinstance(matrix, TritonMatrix):
        return matrix.parts(inputs)
    if isinstance(matrix, SideBySide) and len(inputs):
        packed = [own.packed for own in matrix.matrices if isinstance(own, TritonMatrix)]
        chosen = [tile for own in packed if (tile := _tile(own, inputs))]
        if len(chosen) == len(matrix.matrices):
            return matmul.multiply_side_by_side(packed, inputs, chosen)
    outputs: Tensor = matrix(inputs)
    return outputs[None]


def _tile(packed: PackedWeights, inputs: Tensor) -> tiles.Tile | None:
    gpu, (rows, columns) = card.card_of(inputs.device, inputs.dtype), inputs.shape
    return tiles.for_matrix(gpu, packed.layout, rows, len(packed.codes), columns)
