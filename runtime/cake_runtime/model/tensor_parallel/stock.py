"""Fits a stock transformers layer to a rank's share of its weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from cake_runtime.model.tensor_parallel.group import Group
from cake_runtime.model.tensor_parallel.shard import Shard
from cake_runtime.model.tensor_parallel.weights import CUT_BY_COLUMNS


def narrow_layer(layer: Any, shard: Shard, tensors: Mapping[str, Tensor]) -> None:
    """Prepares a layer of the meta model to load `tensors`, which are all but its matrices."""
    for path, parameter in layer.named_parameters():
        parameter.data = parameter.new_empty(tensors[path].shape)
    # Most families infer the number of heads from their tensors, but Phi-3 and DeepSeek do not.
    attention, index = layer.self_attn, layer.self_attn.layer_idx
    heads, kv_heads = len(shard.own_heads(index)), len(shard.own_kv_heads(index))
    attention.num_heads, attention.num_key_value_heads = heads, kv_heads
    if hasattr(attention, "qkv_proj"):
        attention.config = _WithHeads(attention.config, heads)


def sum_outputs(layer: nn.Module, group: Group) -> None:
    """Sums over the ranks after each module that computes only a part of its output."""
    for path, module in layer.named_modules():
        if path.rpartition(".")[2] in (*CUT_BY_COLUMNS, "experts"):
            module.register_forward_hook(lambda _, __, output: group.all_reduce(output))


class _WithHeads:
    """A view of a config, because its attention function is chosen after the layers are loaded."""

    def __init__(self, config: Any, heads: int) -> None:
        self._config, self.num_attention_heads = config, heads

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)
