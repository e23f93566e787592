"""Multi-head latent attention (MLA) that caches one latent vector for each token.

The stock module expands that vector into a key and a value for every head. Here the key's expansion
is applied to the query instead, and the value's to the result, which is known as weight absorption.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cake_runtime.model.decoder import Lora


def is_latent(attention: object) -> bool:
    return hasattr(attention, "kv_b_proj")


class ExpansionLora:
    """The adapters' updates to the expansion, which are absorbed like it.

    Every row goes through the ranks of all adapters, and keeps only those of its own.
    """

    def __init__(self, lora: Lora, heads: int, place: Callable[[Tensor], Tensor]) -> None:
        count, _, rank, _ = lora.a.shape
        self._a = place(lora.a.flatten(0, 2))
        self._b = place(lora.b.transpose(0, 1).reshape(heads, -1, count * rank))
        self._owners = torch.arange(count * rank, device=self._a.device) // rank + 1

    def of_queries(self, queries: Tensor, adapters: Tensor) -> Tensor:
        return self._own(queries @ self._b[:, : queries.shape[2]], adapters) @ self._a

    def of_results(self, latents: Tensor, value_dim: int, adapters: Tensor) -> Tensor:
        return self._own(latents @ self._a.T, adapters) @ self._b[:, -value_dim:].mT

    def _own(self, shrunk: Tensor, adapters: Tensor) -> Tensor:
        return shrunk.masked_fill(adapters[:, None] != self._owners, 0)


class LatentAttention(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock: Any = stock
        name = "apply_rotary_pos_emb" + "_interleave" * stock.config.rope_interleave
        self._rotate = getattr(sys.modules[type(stock).__module__], name)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Any,
        *_: Any,
        cake: Any,
        lora: ExpansionLora | None = None,
        **__: Any,
    ) -> tuple[Tensor, None]:
        stock, hidden = self.stock, hidden_states[0]
        heads, rank, plain_dim = stock.num_heads, stock.kv_lora_rank, stock.qk_nope_head_dim
        if stock.q_lora_rank is None:
            query = stock.q_proj(hidden)
        else:
            query = stock.q_b_proj(stock.q_a_layernorm(stock.q_a_proj(hidden)))
        query = query.unflatten(1, (heads, -1)).transpose(0, 1)
        compressed = stock.kv_a_proj_with_mqa(hidden)[None]
        latent = stock.kv_a_layernorm(compressed[..., :rank])
        query_rope, key_rope = self._rotate(
            query[None, ..., plain_dim:], compressed[None, ..., rank:], *position_embeddings
        )
        expansion = stock.kv_b_proj.weight.unflatten(0, (heads, -1))
        to_keys, to_values = expansion[:, :plain_dim], expansion[:, plain_dim:]
        absorbed, adapters = query[..., :plain_dim] @ to_keys, cake.batch.adapters
        if lora and adapters is not None:
            absorbed += lora.of_queries(query[..., :plain_dim], adapters)
        query = torch.cat([absorbed, query_rope[0]], 2).transpose(0, 1)
        key = torch.cat([latent, key_rope[0]], 2).transpose(0, 1)
        kv_cache = cake.kv_caches[stock.layer_idx]
        mixed = cake.attend(query, key, key[..., :rank], kv_cache, cake.batch, stock.scaling, None)
        output = mixed.transpose(0, 1) @ to_values.mT
        if lora and adapters is not None:
            output += lora.of_results(mixed.transpose(0, 1), stock.v_head_dim, adapters)
        return stock.o_proj(output.transpose(0, 1).flatten(1))[None], None
