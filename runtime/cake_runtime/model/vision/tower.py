"""transformers' own vision tower and projector, without the text model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import sdpa_kernel
from transformers import AutoConfig, AutoModel

from cake_planner.model.vision_limits import TILE_PATCHES, TILED, VISION
from cake_runtime.model.attention import SDPA_KERNELS
from cake_runtime.model.stock_config import build_failure, loadable
from cake_runtime.model.vision.inputs import TowerInput
from cake_runtime.model.weights import Weights

_NOT_BUILT = "quantization_config", "audio_config"
_TEXT_MODELS = "language_model", "text_model"


class BadTower(Exception):
    """The checkpoint's config and tensors do not make a tower."""


class Tower:
    def __init__(
        self,
        config: Mapping[str, Any],
        weights: Weights,
        device: torch.device,
        dtype: torch.dtype,
        compute_dtype: torch.dtype,
    ) -> None:
        """`config` is the checkpoint's whole config.json. `dtype` is that of the matrices."""
        try:
            self._model = _build(config)
        except Exception as error:
            raise BadTower(build_failure("the vision tower", error)) from None
        self.config: Any = self._model.config
        self.device, self._dtype = device, compute_dtype
        torch.backends.cudnn.allow_tf32 = False  # By default, it narrows float32 convolutions.
        _check(self._model, weights)
        self._load(weights, dtype)
        self.batch_size = 1
        """How many inputs `encode` takes at once."""
        if self.config.model_type in TILED:
            vision = self.config.vision_config
            self.batch_size = max(TILE_PATCHES // (vision.image_size // vision.patch_size) ** 2, 1)

    def encode(self, inputs: Sequence[TowerInput]) -> list[Tensor]:
        """Returns each input's features, as [depth, tokens, hidden]."""
        each = [own.on(self.device, self._dtype) for own in inputs]
        arguments = {name: torch.cat([own[name] for own in each]) for name in each[0]}
        del each
        with sdpa_kernel(SDPA_KERNELS):
            output = self._model.get_image_features(**arguments, return_dict=True)
        by_depth = output.pooler_output, *(output.get("deepstack_features") or ())
        return [torch.stack(own).to(self._dtype) for own in zip(*by_depth, strict=True)]

    def _load(self, weights: Weights, dtype: torch.dtype) -> None:
        def read(path: str, dtype: torch.dtype) -> Tensor:
            return weights.read(f"{VISION}.{path}").to(self.device, dtype)

        model = self._model
        for path, child in list(model.named_modules()):
            if type(child) is nn.Linear:
                narrow = read(f"{path}.weight", dtype)
                model.set_submodule(path, _WideningLinear(narrow, child.bias, self._dtype))
        rest = {
            path: read(path, self._dtype).view(x.shape) for path, x in model.state_dict().items()
        }
        model.load_state_dict(rest, assign=True)
        model.to(self.device)


class _WideningLinear(nn.Module):
    """Keeps its weight narrow, and computes in the dtype of the activations."""

    def __init__(self, narrow: Tensor, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__()
        self._narrow, self._dtype, self.bias = narrow, dtype, bias

    @property
    def weight(self) -> Tensor:
        return self._narrow.to(self._dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)


def _build(config: Mapping[str, Any]) -> Any:
    """Builds the model on the meta device. Only what no checkpoint stores is real."""
    with torch.device("meta"):
        model = AutoModel.from_config(
            AutoConfig.for_model(**loadable(dict(config), without=_NOT_BUILT)),
            attn_implementation="sdpa",
            dtype=torch.float32,
            trust_remote_code=False,
        )
    for name in _TEXT_MODELS:
        if hasattr(model, name):
            setattr(model, name, None)
    stored = model.state_dict()
    for path, buffer in list(model.named_buffers()):
        if path not in stored:
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    return model.eval().requires_grad_(False)


def _check(model: nn.Module, weights: Weights) -> None:
    for path, tensor in model.state_dict().items():
        if (found := weights.shape(f"{VISION}.{path}")) != tensor.shape:
            has = "lacks it" if found is None else f"has {list(found)!s:.100}"
            raise BadTower(
                f"config.json calls for the vision tower's tensor {path} of shape "
                f"{list(tensor.shape)}, but the checkpoint {has}; use the config and the weights "
                "of one model"
            )
