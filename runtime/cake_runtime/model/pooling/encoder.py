"""Runs a range of an encoder's stock layers on a batch of whole inputs."""

import copy
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cake_planner.layers import LayerRange
from cake_runtime.batch import Chunk
from cake_runtime.model.backend import Backend
from cake_runtime.model.matrix import Matrix
from cake_runtime.model.meta_model import EMBEDDING, layer_name
from cake_runtime.model.pooling.attention import GroupedAttention, PackedAttention
from cake_runtime.model.pooling.encoder_model import EncoderModel
from cake_runtime.model.weights import Weights

_TOKEN_TABLES = "word_embeddings", "tok_embeddings"


class EncoderBackend(Backend):
    """Takes its matrices from the device's own backend."""

    meta_model: EncoderModel

    def __init__(self, base: Backend) -> None:
        super().__init__(base.meta_model, base.device, base.dtype, base.quantization)
        self.compute_dtype, self.lost_paths = base.compute_dtype, base.lost_paths
        self._base = base

    def load(self, part: str, weights: Weights) -> Any:
        loaded = self._base.load(part, weights)
        if part != EMBEDDING:
            return loaded
        model = self.meta_model
        rest = copy.deepcopy(model.module(part), {id(model.config): model.config})
        delattr(rest, next(name for name in _TOKEN_TABLES if hasattr(rest, name)))
        stored = {path: model.stored_name(part, path, weights) for path in rest.state_dict()}
        tensors = {path: self.place(weights.read(name)) for path, name in stored.items()}
        rest.load_state_dict(tensors, assign=True)
        return _Embedding(loaded, rest)

    def segment(self, parts: Mapping[str, Any], layers: LayerRange, *_: int, **__: int) -> Any:
        return EncoderSegment(self.meta_model, parts, layers, self.device)


class _Embedding(NamedTuple):
    tokens: Matrix
    rest: nn.Module
    """The stock module without its table of tokens."""


class EncoderSegment:
    """Takes the chunks themselves, and returns the hidden state before any final norm."""

    def __init__(
        self,
        meta_model: EncoderModel,
        parts: Mapping[str, Any],
        layers: LayerRange,
        device: torch.device,
    ) -> None:
        self._device = device
        self._attention = PackedAttention if device.type == "cpu" else GroupedAttention
        self._embedding: _Embedding | None = parts[EMBEDDING] if layers.first == 0 else None
        stock = meta_model.module(EMBEDDING)
        self._pad_token: int | None = getattr(stock, "padding_idx", None)
        self._token_types: int = getattr(meta_model.config, "type_vocab_size", 0)
        self._has_types = hasattr(stock, "token_type_embeddings")
        self._model = model = meta_model.build().base_model
        model.embeddings = self._embedding.rest if self._embedding else _Incoming()
        own = nn.ModuleList(parts[layer_name(index)] for index in layers.indices)
        model.set_submodule(meta_model.layers_path, own)
        model.pooler, model.final_norm = None, nn.Identity()
        if rotary := meta_model.rotary():
            model.rotary_emb = rotary.to(device)

    def __call__(self, chunks: Sequence[Chunk], hidden: Tensor | None) -> Tensor:
        tokens, positions, types = torch.from_numpy(self._rows(chunks)).to(self._device)
        if self._embedding:
            hidden = self._embedding.tokens.rows(tokens)
        assert hidden is not None
        output: Tensor = self._model(
            inputs_embeds=hidden[None],
            position_ids=positions[None],
            **({"token_type_ids": types[None]} if self._has_types else {}),
            return_dict=True,
            cake=self._attention([len(chunk.tokens) for chunk in chunks]),
        ).last_hidden_state
        return output[0]

    def _rows(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """Returns the token, the position and the token type of each row."""
        lengths = np.array([len(chunk.tokens) for chunk in chunks])
        tokens = np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), np.int64)
        first_rows = (lengths.cumsum() - lengths).repeat(lengths)
        positions = np.arange(len(tokens)) - first_rows
        seconds = np.repeat([chunk.second_segment or chunk.end for chunk in chunks], lengths)
        types = (positions >= seconds) & (self._token_types > 1)
        if self._pad_token is not None:  # RoBERTa counts on from this number, and skips that token.
            counts = tokens != self._pad_token
            total = counts.cumsum()
            positions = (total - (total - counts)[first_rows]) * counts + self._pad_token
        return np.stack([tokens, positions, types])


class _Incoming(nn.Module):
    """Replaces the embedding in a later stage."""

    def forward(self, *, inputs_embeds: Tensor, **_: Any) -> Tensor:
        return inputs_embeds
