"""Errors for what is not a model that can be served. Each says what to do next."""

import re
from collections.abc import Collection
from pathlib import PurePath

from cake_planner.errors import CakeError

OTHER_COPY = "name a copy of the model as safetensors or GGUF, which the Hub has of most models"
OTHER_FAMILY = (
    "see whether a newer release of cake-operator serves it, or choose a model whose config.json "
    "has one of these as its model_type"
)

_HUB_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/([\w.-]+/[\w.-]+)(:[\w.-]+)?(/[^?#]*)?.*"
)
_OLLAMA_NAME = re.compile(r"(?:library/)?(\w[\w.-]{0,80}):\w[\w.-]*", re.ASCII)
_PICKLES = {".bin", ".pt", ".pth", ".ckpt"}
_OTHER_ENGINES = {
    ".onnx": "ONNX",
    ".ggml": "GGML, which GGUF replaced",
    ".llamafile": "llamafile",
    ".nemo": "NeMo",
    ".engine": "TensorRT",
    ".tflite": "LiteRT",
    ".litertlm": "LiteRT",
    ".h5": "Keras",
    ".msgpack": "Flax",
}


def not_served(problem: str, next_step: str = OTHER_COPY) -> CakeError:
    return CakeError(f"{problem}; {next_step}", "UnsupportedModel")


def other_format(place: str, names: Collection[str]) -> CakeError | None:
    """Recognises files that hold a model in a form that is not read."""
    suffixes = {PurePath(name).suffix.lower() for name in names}
    if "adapter_config.json" in names:
        return not_served(
            f"{place} holds an adapter, and not a whole model",
            "name its base model, which is base_model_name_or_path in adapter_config.json, and add "
            f"`--adapter NAME={place}` or an entry in spec.adapters",
        )
    if "params.json" in names and any(name.startswith("consolidated") for name in names):
        return not_served(f"{place} holds a model in Mistral's or Meta's own layout")
    if "model_index.json" in names:
        return not_served(f"{place} holds a diffusion pipeline", "name a language model")
    if ".safetensors" in suffixes:
        return None
    if engine := next((name for end, name in _OTHER_ENGINES.items() if end in suffixes), None):
        return not_served(f"{place} holds weights in the format {engine}")
    if suffixes & _PICKLES:
        return not_served(
            f"{place} holds only pickled weights, which can run code and are never loaded",
            f"{OTHER_COPY}, or if you trust it, save it again with transformers' save_pretrained",
        )
    return None


def other_name(model: str) -> CakeError | None:
    """Recognises the ways in which other tools name a model."""
    if url := _HUB_URL.fullmatch(model):
        file = PurePath(url[3] or "")
        variant = f":{file.name}" if file.suffix == ".gguf" else url[2] or ""
        problem = f"a model is named by its Hub id and not by an address; write {url[1]}{variant}"
    elif ollama := _OLLAMA_NAME.fullmatch(model):
        problem = (
            f"{model} looks like a name in Ollama's registry, which is not read; find the model at "
            f"https://huggingface.co/models?library=gguf&search={ollama[1]} and name it as "
            f"ORG/NAME:Q4_K_M, or give the file that `ollama show --modelfile {model}` prints "
            "after FROM"
        )
    elif "://" in model:
        problem = "a model is not read from an address; download it, and name its folder or file"
    else:
        return None
    return CakeError(problem, "ModelNotFound")
