"""Presents a GGUF file's tensors with the values and the order that they have in transformers.

llama.cpp's converter reorders rows and changes some values to suit its kernels. This undoes that.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from cake_planner.errors import CakeError
from cake_planner.model.ggml import BLOCK_TYPES
from cake_planner.model.gguf.architectures import Architecture
from cake_planner.model.gguf.latent import joined_shape, latent_halves
from cake_runtime.model.formats.ggml import GgmlLinear
from cake_runtime.model.formats.linears import StoredLinear

_GATES = ".in_proj_b.weight", ".in_proj_a.weight"


class StoredTensors(Protocol):
    def shape(self, name: str) -> tuple[int, ...] | None: ...

    def dtype(self, name: str) -> str: ...

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        """Reads rows of the last dimension: as floats, or as the bytes of a block type."""


class GgufWeights:
    def __init__(
        self, stored: StoredTensors, architecture: Architecture, config: Mapping[str, Any]
    ) -> None:
        self._stored, self._architecture, self._config = stored, architecture, config
        self._joined: dict[str, Tensor] = {}
        """The joined tensors whose last rows have not been read yet."""

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._stored.shape(name) or joined_shape(name, self._stored.shape)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        if not (shape := self._stored.shape(name)):
            return self._read_joined(name, start, stop)
        if self._architecture.gates_by_key_head and name.endswith(_GATES):
            return self._read_gate(name)[start:stop]
        if len(shape) == 1:
            vector, order = self._floats(name, 0, 1)[0], self._row_order(name, shape[0])
            return self._restored(name, vector if order is None else vector[order])[start:stop]
        each, stop = math.prod(shape[1:-1]), shape[0] if stop is None else stop
        rows = self._floats(name, start * each, stop * each)
        return self._restored(name, rows.view(-1, *shape[1:]))

    def linear(self, name: str) -> StoredLinear | None:
        """Returns None unless the tensor is stored in a block type."""
        if not (shape := self._stored.shape(name)) or self._stored.dtype(name) not in BLOCK_TYPES:
            return None
        rows, order = math.prod(shape[:-1]), self._column_order(name, shape[-1])
        return GgmlLinear(
            self._stored.dtype(name), rows, shape[-1], partial(self._rows, name), order
        )

    def _floats(self, name: str, start: int, stop: int) -> Tensor:
        if linear := self.linear(name):
            return linear.floats(start, stop)
        rows = self._rows(name, start, stop)
        order = self._column_order(name, rows.shape[1])
        return rows if order is None else rows[:, order.argsort()]

    def _rows(self, name: str, start: int, stop: int) -> Tensor:
        """Reads rows in transformers' order, with one read for each run of adjacent stored rows."""
        shape = self._stored.shape(name) or ()
        if len(shape) == 1 or (order := self._row_order(name, shape[0])) is None:
            return self._stored.read_rows(name, start, stop)
        wanted, places = order[start:stop].sort()
        runs = wanted.tensor_split((wanted.diff() > 1).nonzero().flatten() + 1)
        rows = [self._stored.read_rows(name, int(run[0]), int(run[-1]) + 1) for run in runs]
        return torch.cat(rows)[places.argsort()]

    def _row_order(self, name: str, rows: int) -> Tensor | None:
        """The stored row that holds each row of transformers, or None if they are the same."""
        module = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
        if self._architecture.interleaved_qk and module in ("q_proj", "k_proj"):
            head = self._config["head_dim"]
            return _swapped(name, rows, rows // head, head // 2, 2, 1)
        if not (self._architecture.tiled_value_heads and ".linear_attn." in name):
            return None
        if module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias"):
            return self._value_order(name, rows)
        if module not in ("in_proj_qkv", "conv1d", "in_proj_z"):
            return None
        values = self._config["linear_num_value_heads"] * self._config["linear_value_head_dim"]
        before = max(rows - values, 0)  # The queries and the keys come first.
        return torch.cat([torch.arange(before), before + self._value_order(name, rows - before)])

    def _column_order(self, name: str, columns: int) -> Tensor | None:
        """The input that each stored column multiplies, or None if they are in order."""
        if not (self._architecture.tiled_value_heads and name.endswith(".out_proj.weight")):
            return None
        order = self._value_order(name, columns).argsort()
        return None if torch.equal(order, torch.arange(columns)) else order

    def _value_order(self, name: str, size: int) -> Tensor:
        keys, values = (self._config[f"linear_num_{kind}_heads"] for kind in ("key", "value"))
        return _swapped(name, size, 1, values // keys, keys, size // values)

    def _restored(self, name: str, values: Tensor) -> Tensor:
        if name.endswith(".A_log"):
            return values.float().neg().log()
        shifted = name.endswith("norm.weight") and ".linear_attn." not in name
        return values.float() - 1 if shifted and self._architecture.norms_plus_one else values

    def _read_gate(self, name: str) -> Tensor:
        """The two stored tensors are the halves of one, which has both gates of each key head."""
        halves = [name.rpartition(".in_proj_")[0] + gate for gate in _GATES]
        rows = self._config["linear_num_value_heads"]
        both = torch.cat([self._floats(half, 0, rows) for half in halves])
        by_head = torch.unflatten(both, 0, (self._config["linear_num_key_heads"], 2, -1))
        return by_head[:, halves.index(name)].flatten(0, 1)

    def _read_joined(self, name: str, start: int, stop: int | None) -> Tensor:
        """The keys' half is quantised along the other dimension, so the whole becomes floats."""
        if (whole := self._joined.pop(name, None)) is None:
            keys, values = (self.read(half).float() for half in latent_halves(name))
            whole = torch.cat([keys.transpose(1, 2), values], 1).flatten(0, 1)
        if stop is not None and stop < len(whole):
            self._joined[name] = whole
        return whole[start:stop]


def _swapped(name: str, size: int, *shape: int) -> Tensor:
    """The indices of a tensor of four dimensions, with the middle two swapped."""
    if math.prod(shape) != size:
        raise CakeError(
            f"{name} does not divide into the heads that the GGUF file's metadata gives; "
            "convert the model again",
            "InvalidModel",
        )
    return torch.arange(size).view(shape).transpose(1, 2).flatten()
