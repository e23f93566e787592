import dataclasses

import pytest
import torch

from cake_planner.batching import BLOCK_TOKENS
from cake_runtime.batch import Chunk
from cake_runtime.model.cuda import card
from cake_runtime.model.cuda.kernels import attention
from cake_runtime.model.forward_batch import ForwardBatch
from tests.runtime.model.cuda import cases

MIXED = [(70, 71), (0, 19), (47, 70), (0, 1)]
DECODES = [(140, 141), (0, 1), (62, 68)]


@pytest.mark.parametrize("spans", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window"), [(6, 2, 24, None), (7, 1, 80, 21), (2, 2, 8, 1)]
)
def test_attention_equals_plain_torch(spans, heads, kv_heads, dim, window, device, dtype):
    cases.compare_attention(spans, heads, kv_heads, dim, window, device, dtype)


@pytest.mark.parametrize("spans", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize("unusual", [{"cap": 1.5}, {"sinks": True}, {"value_dim": 16}], ids=str)
def test_soft_caps_sinks_and_values_of_another_size(spans, unusual, device, dtype):
    cases.compare_attention(spans, 4, 2, 24, 50, device, dtype, **unusual)


def test_a_padding_row_stores_nothing(device, dtype):
    kv_cache = torch.zeros(2, 2, BLOCK_TOKENS, 1, 16, device=device, dtype=dtype)
    batch, row = ForwardBatch.of([Chunk([0], 0, [0])], device), kv_cache[0, 0, :1] + 1
    batch.slot_mapping.fill_(-1)
    attention.attend(row, row, row, kv_cache, batch, 1.0, None)
    assert not kv_cache.any()


@pytest.mark.parametrize("window", [None, 70])
def test_keys_split_among_more_programs_than_they_fill(window, device, dtype, monkeypatch):
    tensor_cores = card.card_of(device, dtype).tensor_cores
    monkeypatch.setattr(card, "card_of", lambda *_: card.Card(3, tensor_cores))
    cases.compare_attention([(199, 201)], 4, 1, 32, window, device, dtype)


@pytest.mark.parametrize("processors", [1, 4], ids=["whole", "split"])
@pytest.mark.parametrize("window", [None, 130, 290])
def test_a_late_chunk_with_tiles_that_need_no_mask(window, processors, device, dtype, monkeypatch):
    own = dataclasses.replace(card.card_of(device, dtype), processors=processors)
    monkeypatch.setattr(card, "card_of", lambda *_: own)
    cases.compare_attention([(383, 403)], 4, 1, 128, window, device, dtype, sinks=True)


def test_a_kv_cache_of_more_than_two_billion_numbers(device):
    """Only one block is touched, so a CPU never commits the rest of the memory."""
    blocks, dim = 2**31 // (BLOCK_TOKENS * 16) + 1, 16
    half = torch.empty(blocks, BLOCK_TOKENS, 1, dim, device=device, dtype=torch.float16)
    kv_cache = half.expand(2, *half.shape)  # Keys and values share memory, to halve the size.
    row = cases.noise(1, 1, dim, device=device, dtype=torch.float16)
    batch = ForwardBatch.of([Chunk([0], 0, [blocks - 1])], device)
    assert torch.equal(attention.attend(row, row, row, kv_cache, batch, 1.0, None), row)
    assert torch.equal(half[-1, :1], row)
