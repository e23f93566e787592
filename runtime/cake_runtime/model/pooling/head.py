"""Turns the last layer's hidden state into a vector or a score for each chunk."""

import copy
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cake_planner.model.families import canonical_name
from cake_runtime.batch import Chunk
from cake_runtime.model.backend import Backend
from cake_runtime.model.meta_model import NORM, check_tensors
from cake_runtime.model.weights import Weights


class HeadSpec(NamedTuple):
    mode: str
    reranks: bool
    parts: Sequence[str]
    """The parts of the checkpoint that it reads."""
    dense: Mapping[str, bool]
    """The parts that are `Dense` layers, and whether tanh follows each."""


class PoolingHead:
    """It computes in float32, which costs little after the layers."""

    def __init__(self, spec: HeadSpec, backend: Backend, weights: Weights) -> None:
        model, self._mode = backend.meta_model, spec.mode

        def load(path: str, stock: nn.Module) -> nn.Module:
            module = copy.deepcopy(stock, {id(model.config): model.config})
            empty = module.state_dict()
            names = {own: str(canonical_name(f"{path}.{own}")) for own in empty}
            check_tensors({names[own]: tuple(empty[own].shape) for own in empty}, weights)
            tensors = {own: weights.read(name) for own, name in names.items()}
            module.load_state_dict(tensors, assign=True)
            return module.to(backend.device, torch.float32)

        self._norm = load(NORM, model.module(NORM)) if NORM in spec.parts else nn.Identity()
        self._reranks = spec.reranks
        stock = model.score_modules() if self._reranks else _dense_modules(spec, weights)
        self._layers = nn.Sequential(*(load(*item) for item in stock.items()))

    def __call__(self, hidden: Tensor, chunks: Sequence[Chunk]) -> list[bytes]:
        """Returns float32 numbers. A chunk gets none if the mode takes a token of another one."""
        lengths = [len(chunk.tokens) for chunk in chunks]
        bounds = torch.tensor([0, *accumulate(lengths)], device=hidden.device)
        if self._mode in ("cls", "lasttoken"):
            first = self._mode == "cls"
            pooled = self._norm(hidden[bounds[:-1] if first else bounds[1:] - 1].float())
            counts = [chunk.start == 0 if first else chunk.samples > 0 for chunk in chunks]
        else:
            rows = torch.arange(len(hidden), device=hidden.device)
            mode = "sum" if self._mode == "mean" else "max"
            pooled = functional.embedding_bag(
                rows, self._norm(hidden.float()), bounds[:-1], mode=mode
            )
            counts = [True] * len(chunks)
        if len(self._layers):
            rows = bounds.diff()[:, None] if self._mode == "mean" else bounds.new_ones(1)
            pooled = self._layers((pooled / rows)[:, None]).flatten(1)  # As inputs of one token.
            if not self._reranks:  # The master divides any vector of the mode `mean`.
                pooled *= rows
        vectors = pooled.cpu().numpy()
        return [v.tobytes() if count else b"" for v, count in zip(vectors, counts, strict=True)]


def _dense_modules(spec: HeadSpec, weights: Weights) -> dict[str, nn.Module]:
    modules: dict[str, nn.Module] = {}
    for name, tanh in spec.dense.items():
        outputs, inputs = weights.shape(f"{name}.weight") or (0, 0)
        modules[name] = nn.Linear(inputs, outputs, bool(weights.shape(f"{name}.bias")))
        modules[f"{name}.activation"] = nn.Tanh() if tanh else nn.Identity()
    return modules
