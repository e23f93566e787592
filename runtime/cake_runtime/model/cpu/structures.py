"""The ctypes mirrors of the structs in the C sources, field for field."""

import ctypes
from ctypes import Structure, c_float, c_int32, c_int64, c_void_p
from typing import Any, ClassVar

import torch
from torch import Tensor

KINDS: dict[torch.dtype | str, int] = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    "int8": 3,
    "int4": 4,
    "fp8": 5,
}
FUNCTIONS = {"silu": 0, "gelu_tanh": 1, "relu2": 2}


def address(tensor: Tensor | None) -> c_void_p:
    """Returns the tensor's data pointer. The caller must keep the tensor alive."""
    return c_void_p(None if tensor is None else tensor.data_ptr())


class CStructure(Structure):
    """A struct whose pointer fields take a tensor, a struct, a list of structs, or None."""

    def __init__(self, *values: Any, **fields: Any) -> None:
        self.targets: dict[str, Any] = {}
        """The objects that the pointer fields refer to, kept alive as long as this struct."""
        self._arrays: list[ctypes.Array[Any]] = []
        for name, value in fields.items():
            if isinstance(value, Tensor | Structure | list):
                self.targets[name], fields[name] = value, self._address(value)
        super().__init__(*values, **fields)

    def _address(self, target: Tensor | Structure | list[Structure]) -> int | None:
        if isinstance(target, Tensor):
            assert target.is_contiguous()
            return target.data_ptr()
        if isinstance(target, Structure):
            return ctypes.addressof(target)
        if not target:
            return None
        self._arrays.append((type(target[0]) * len(target))(*target))
        return ctypes.addressof(self._arrays[-1])


def _fields(pointers: str, integers: str = "", floats: str = "") -> list[tuple[str, Any]]:
    kinds = (pointers, c_void_p), (integers, c_int32), (floats, c_float)
    return [(name, kind) for names, kind in kinds for name in names.split()]


class CMatrix(CStructure):
    _fields_ = (
        *_fields("panels scales bias layout"),
        ("panel_bytes", c_int64),
        *_fields("", "kind outputs inputs integer"),
    )


class CSlice(CStructure):
    _fields_ = _fields("matrix order", "first outputs column")


class CUpdate(CStructure):
    _fields_ = _fields("a b", "rank first outputs")


class CLora(CStructure):
    _fields_ = _fields("updates", "projections inputs outputs kind strips")


class CLinear(CStructure):
    _fields_ = _fields("slices lora", "passes experts inputs outputs")


class CMlp(CStructure):
    _fields_ = _fields("up down", "function gated", "alpha limit up_offset")


class CRouter(CStructure):
    _fields_ = _fields("linear", "top_k renormalize")


class CAttention(CStructure):
    _fields_ = _fields(
        "keys values key_scales value_scales sinks",
        "heads kv_heads key_dim value_dim window kind windowed chunked latent causal",
        "scale soft_cap",
    )


class CNorm(CStructure):
    _fields_ = _fields("weight bias", "size width centered", "epsilon")


class CRope(CStructure):
    _fields_ = _fields(
        "frequencies long_frequencies axes", "pairs interleaved period", "gain query_growth"
    )


class CLayer(CStructure):
    _fields_ = _fields(
        "attention_norm query_norm key_norm attention_output_norm mlp_norm mlp_output_norm "
        "value_norm qkv output attention router mlp",
        "rope parallel keys_as_values",
        "residual_scale output_scale",
    )


class CGroup(CStructure):
    _fields_ = _fields("mailboxes", "rank ranks")


class CSegment(CStructure):
    _fields_ = _fields(
        "embedding layers ropes norm head group",
        "first_layer layer_count rope_count most_pairs hidden_size",
        "embedding_scale logit_scale logit_cap",
    )


class CForwardBatch(CStructure):
    _fields_ = _fields(
        "tokens positions slot_mapping sample_rows spans block_tables long_rope "
        "window_slot_mapping window_spans adapters rope_positions last_keys image_rows "
        "image_features hidden logits",
        "rows samples spans_count image_depth images",
    )


class CCall(CStructure):
    """The arguments of a function in kernels.c."""

    function: ClassVar[str]

    def run(self, library: ctypes.CDLL) -> None:
        if getattr(library, self.function)(ctypes.byref(self)):
            raise MemoryError("there is no memory left for this batch's activations")


class CRunCall(CCall):
    function = "cake_run"
    _fields_ = _fields("segment batch")


class CMultiplyCall(CCall):
    function = "cake_multiply"
    _fields_ = _fields("linear x y", "rows")


class CLoraCall(CCall):
    function = "cake_lora"
    _fields_ = _fields("lora adapters x y", "rows")


class CEmbedCall(CCall):
    function = "cake_embed"
    _fields_ = _fields("matrix tokens y", "rows")


class CExpertsCall(CCall):
    function = "cake_experts"
    _fields_ = _fields("mlp topk_ids topk_weights x y", "rows top_k")


class CAllReduceCall(CCall):
    function = "cake_all_reduce"
    _fields_ = (*_fields("group x"), ("count", c_int64))


class CAttendCall(CCall):
    function = "cake_attend"
    _fields_ = _fields("attention batch queries keys values y")
