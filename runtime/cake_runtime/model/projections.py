"""Which of a stock layer's linear modules each matrix of a `DecoderLayer` fuses, in order."""

from torch import nn

_ATTENTION, _MLP = ("self_attn",), ("mlp", "shared_mlp")
_FUSED = {
    "qkv": (_ATTENTION, ("qkv_proj", "q_proj", "k_proj", "v_proj")),
    "output": (_ATTENTION, ("o_proj",)),
    "up": (_MLP, ("gate_up_proj", "gate_proj", "up_proj", "c_fc", "input_linear")),
    "down": (_MLP, ("down_proj", "c_proj", "output_linear")),
}


def linears_of(layer: nn.Module) -> dict[str, nn.Linear]:
    return {path: child for path, child in layer.named_modules() if isinstance(child, nn.Linear)}


def fused_projections(layer: nn.Module) -> dict[str, list[str]]:
    """Returns the modules' paths by the field of `LayerLoras`. A mixture has none for its MLP."""
    linears = linears_of(layer)
    return {
        matrix: [path for o in owners for name in names if (path := f"{o}.{name}") in linears]
        for matrix, (owners, names) in _FUSED.items()
    }
