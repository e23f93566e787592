"""Stacks LoRA adapters for one layer, and attaches them to a described or a stock layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cake_planner.errors import CakeError
from cake_runtime.model.decoder import DecoderLayer, LayerLoras, Lora
from cake_runtime.model.latent_attention import ExpansionLora, LatentAttention
from cake_runtime.model.lora import Adapter, AddLora, LoraWeights
from cake_runtime.model.projections import fused_projections, linears_of
from cake_runtime.model.tensor_parallel.weights import Cut

_RANK_MULTIPLE = 8
_UNSERVED = {"experts", "gate", "router"}


class LoraBackend(Protocol):
    add_lora: AddLora

    def place(self, vector: Tensor) -> Tensor: ...

    def place_lora(self, lora: Lora) -> Lora: ...


def check_in_layers(adapters: Sequence[Adapter]) -> None:
    for name in (name for adapter in adapters for name in adapter):
        if not name.startswith("model.layers."):
            raise _unserved(name)


class LayerAdapters:
    """What the adapters hold for one layer, cut to this rank's share."""

    def __init__(
        self,
        part: str,
        stock: nn.Module,
        adapters: Sequence[Adapter],
        cuts: Mapping[str, Cut],
        backend: LoraBackend,
    ) -> None:
        """`stock` is the meta model's layer."""
        self._stock, self._cuts, self._backend = stock, cuts, backend
        self._count, self._linears = len(adapters), linears_of(stock)
        self._updates: dict[str, dict[int, LoraWeights]] = {}
        """By the module's path, and then by the adapter's index."""
        for index, adapter in enumerate(adapters):
            for name, update in adapter.items():
                if (path := name.removeprefix(f"{part}.")) != name:
                    self._check(name, path, update)
                    self._updates.setdefault(path, {})[index] = update

    def described(self, layer: DecoderLayer) -> DecoderLayer:
        loras = {
            matrix: self._backend.place_lora(self._stack(paths))
            for matrix, paths in fused_projections(self._stock).items()
            if self._updates.keys() & paths
        }
        return replace(layer, loras=LayerLoras(**loras))

    def hook(self, layer: nn.Module) -> list[RemovableHandle]:
        """Makes a stock layer apply the adapters, until the handles are removed."""
        if not self._updates:
            return []
        backend = self._backend
        hooks = _StockHooks(backend.add_lora)
        handles = [layer.register_forward_pre_hook(hooks.before_layer, with_kwargs=True)]
        for wrapped_path, module in layer.named_modules():
            path = wrapped_path.replace(".stock.", ".")
            if isinstance(module, LatentAttention) and f"{path}.kv_b_proj" in self._updates:
                stack = self._stack([f"{path}.kv_b_proj"])
                lora = ExpansionLora(stack, module.stock.num_heads, backend.place)
                passing = partial(_pass_lora, lora)
                handles.append(module.register_forward_pre_hook(passing, with_kwargs=True))
            elif path in self._updates and not path.endswith(".kv_b_proj"):
                hook = partial(hooks.after_linear, backend.place_lora(self._stack([path])))
                # It must come before any sum over the ranks.
                handles.append(module.register_forward_hook(hook, prepend=True))
        return handles

    def _check(self, name: str, path: str, update: LoraWeights) -> None:
        if _UNSERVED.intersection(path.split(".")):
            raise _unserved(name)
        if path not in self._linears:
            raise CakeError(
                f"an adapter changes {name}, but this checkpoint has no such linear module; use "
                "the checkpoint that the adapter was trained on, or merge the adapter into that",
                "InvalidModel",
            )
        (a, b), (features, columns) = update, self._linears[path].weight.shape
        if (a.shape[1:], b.shape) != ((columns,), (features, len(a))):
            raise CakeError(
                f"an adapter has matrices of shapes {list(a.shape)} and {list(b.shape)} for "
                f"{name}, which is [{features}, {columns}]; use an adapter of this base model",
                "InvalidModel",
            )

    def _stack(self, paths: Sequence[str]) -> Lora:
        """Puts the projections end to end, with zeros where an adapter has no update."""
        cuts = [self._cuts.get(path, Cut()) for path in paths]
        wholes = (self._linears[path].weight.shape for path in paths)
        shapes = [cut.shape(*whole) for cut, whole in zip(cuts, wholes, strict=True)]
        bounds = 0, *accumulate(features for features, _ in shapes)
        updates = [self._updates.get(path, {}) for path in paths]
        rank = max(len(update.a) for own in updates for update in own.values())
        rank += -rank % _RANK_MULTIPLE
        a = torch.zeros(self._count, len(paths), rank, shapes[0][1])
        b = torch.zeros(self._count, bounds[-1], rank)
        for place, (cut, own) in enumerate(zip(cuts, updates, strict=True)):
            features = slice(bounds[place], bounds[place + 1])
            for index, update in own.items():
                a[index, place, : len(update.a)] = cut.own_columns(update.a)
                b[index, features, : len(update.a)] = cut.own_rows(update.b)
        return Lora(a, b, bounds)


class _StockHooks:
    """Carries the rows' adapters from a layer's arguments to its linears, which get only rows."""

    def __init__(self, add_lora: AddLora) -> None:
        self._add_lora = add_lora
        self._adapters: Tensor | None = None

    def before_layer(self, _layer: nn.Module, _args: Any, kwargs: Mapping[str, Any]) -> None:
        self._adapters = kwargs["cake"].batch.adapters

    def after_linear(self, lora: Lora, _: nn.Module, args: Sequence[Tensor], out: Tensor) -> Tensor:
        if self._adapters is not None:
            rows, out = len(self._adapters), out.contiguous()
            inputs = args[0].contiguous().view(rows, -1)
            self._add_lora(lora, inputs, out.view(rows, -1), self._adapters)
        return out


def _pass_lora(lora: ExpansionLora, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return args, kwargs | {"lora": lora}


def _unserved(name: str) -> CakeError:
    return CakeError(
        f"an adapter changes {name}, but only the linear modules of a layer can be served, without "
        "its routed experts and its router; merge the adapter into the base model",
        "InvalidModel",
    )
