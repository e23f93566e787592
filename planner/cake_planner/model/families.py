"""The supported model families. A family is listed only once it is tested against transformers."""

import re
from collections.abc import Mapping
from typing import Any

from cake_planner.errors import CakeError
from cake_planner.model.aliases import resolve_alias
from cake_planner.model.formats import format_of
from cake_planner.model.refusals import OTHER_FAMILY, not_served

FAMILIES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "mixtral",
    "phi3",
    "gemma2",
    "gemma3_text",
    "olmo2",
    "olmo3",
    "exaone4",
    "granite",
    "granitemoe",
    "cohere",
    "smollm3",
    "glm4",
    "starcoder2",
    "gpt_oss",
    "deepseek_v3",
    "ministral",
    "ministral3",
    "gemma4_text",
    "gemma4_unified_text",
    "llama4_text",
    "glm4_moe",
    "minimax_m2",
    "qwen3_next",
    "nemotron_h",
    "granitemoeshared",
    "granitemoehybrid",
)
ENCODERS = ("bert", "roberta", "xlm-roberta", "modernbert")
"""Families that only embed or rerank. Those in `FAMILIES` may do so too."""
POOLING = "cake_pooling"
"""The key under which a checkpoint's config holds its `PoolingSettings`, once they are read.

They thereby reach the weight cache, a worker without files, and the digest of the config.
"""
NOT_POOLED = "_cake_not_pooled"
"""The key of the reason why a language model's sentence-transformers files are not followed."""
OVERFLOW_FLOAT16 = ("gemma2", "gemma3_text", "glm4", "gpt_oss")
"""Families whose activations can overflow float16, so `auto` never picks that dtype for them."""
GEMMA4 = ("gemma4_text", "gemma4_unified_text")
WRAPPERS = {
    **{
        family: f"{family}_text"
        for family in (
            *("gemma3", "gemma4", "gemma4_unified", "llama4"),
            *("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        )
    },
    "mistral3": "mistral",
    "kimi_k25": "deepseek_v3",
    **dict.fromkeys(("idefics3", "smolvlm"), "llama"),
}
"""Maps each multimodal family to the type of its text model."""

_SERVED = "name an instruct model, or an embedder or a reranker such as those of BERT or Qwen3"
_NAME_THEIR_TEXT_MODEL = {"mistral3", "kimi_k25", "idefics3", "smolvlm"}
_TIED_BY_DEFAULT = {"gemma2", "gemma3_text", *GEMMA4, "cohere", "smollm3", "starcoder2"}
_NOT_READ = re.compile(
    r"(model\.)?(visual|vision_(tower|model|embedder)|audio_tower|embed_(vision|audio)"
    r"|(multi_modal|mm)_projector|connector|mtp|layers\.\d+\.self_attn\.indexer)\."
)
_RENAMED = {
    # Granite's mixtures
    "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
    "block_sparse_moe.router.layer.": "block_sparse_moe.router.",
    # Kimi K2.5, as transformers saves it
    "language_model.model.blocks.": "model.layers.",
    # SmolVLM
    "model.text_model.": "model.",
    # Nemotron-H
    "backbone.": "model.",
    "model.norm_f.": "model.norm.",
    # The first BERT checkpoints
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
}
_ENCODER_PREFIX = r"(?:bert\.|roberta\.|model\.)?"
_ENCODER_NOT_READ = re.compile(rf"cls\.|{_ENCODER_PREFIX}embeddings\.(position|token_type)_ids")
_WITHOUT_LM_HEAD = {
    re.compile(f"^{_ENCODER_PREFIX}{stored}"): canonical
    for stored, canonical in {
        r"embeddings\.(?:(?:word|tok)_embeddings\.)?": "model.embed_tokens.",  # Nemotron-H too
        r"(?:encoder\.layer|layers)\.": "model.layers.",
        r"embed_tokens\.": "model.embed_tokens.",
        r"(?:final_)?norm\.": "model.norm.",
        r"((?:pooler|head|classifier)\.(?:dense|norm)\.)": r"score.\1",
        r"classifier\.(?:out_proj\.)?": "score.",
    }.items()
}
"""Gives encoders, and decoders that were saved without a head, the parts of any other model."""


def unsupported(problem: str) -> CakeError:
    return not_served(problem, f"{OTHER_FAMILY}: " + ", ".join((*FAMILIES, *ENCODERS)))


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of the text model, with `tie_word_embeddings` always set."""
    family, text = str(config.get("model_type")), dict(config)
    if family in WRAPPERS:
        text = _unwrapped(config, family)
    elif family == "mistral" and config.get("layer_types"):  # As transformers loads it.
        text["model_type"] = "ministral"
    if POOLING in config:  # It has no LM head.
        text |= {POOLING: config[POOLING], "tie_word_embeddings": False}
    tied = str(text.get("model_type")) in _TIED_BY_DEFAULT
    return {"tie_word_embeddings": tied} | resolve_alias(text)


def _unwrapped(config: Mapping[str, Any], wrapper: str) -> dict[str, Any]:
    inner, family = config.get("text_config"), WRAPPERS[wrapper]
    if wrapper == "qwen2_5_vl" and inner is None:  # As published, its config is not nested.
        inner = {key: value for key, value in config.items() if key != "vision_config"}
    if not isinstance(inner, dict):
        raise CakeError(
            f"config.json of a {wrapper} model has no text_config; restore the original file",
            "InvalidModel",
        )
    if wrapper in _NAME_THEIR_TEXT_MODEL:
        family = inner.get("model_type", family)
    shared = ("tie_word_embeddings", "quantization_config")
    outer = {key: config[key] for key in shared if config.get(key) is not None}
    if wrapper == "qwen2_5_vl" and inner.get("tie_word_embeddings"):  # Either level ties its head.
        outer["tie_word_embeddings"] = True
    if wrapper in ("idefics3", "smolvlm"):  # Only the outer level does.
        outer.setdefault("tie_word_embeddings", False)
    return inner | outer | {"model_type": family}


def canonical_name(tensor_name: str) -> str | None:
    """Returns a tensor's name in the text model, or None if it is never read.

    Those are the tensors for vision, audio, multi-token prediction and sparse attention's indexer.
    """
    if _NOT_READ.match(tensor_name) or _ENCODER_NOT_READ.match(tensor_name):
        return None
    for stored, canonical in _RENAMED.items():
        tensor_name = tensor_name.replace(stored, canonical)
    tensor_name = re.sub(r"^(model\.)?language_model\.", r"\1", tensor_name)
    if tensor_name.startswith("model.layers."):  # A large mixture has 100,000 of these.
        return tensor_name
    for pattern, canonical in _WITHOUT_LM_HEAD.items():
        tensor_name = pattern.sub(canonical, tensor_name)
    return tensor_name


def check_family(config: Mapping[str, Any]) -> None:
    family = text_config(config).get("model_type")
    if family is None:
        raise unsupported("config.json names no model_type")
    if family not in (*FAMILIES, *ENCODERS):
        raise unsupported(f"the family {family!r:.60} is not served")


def check_supported(config: Mapping[str, Any]) -> None:
    check_family(config)
    text = text_config(config)
    family, pools = text["model_type"], POOLING in text
    format_of(text)
    if family in ENCODERS:
        _check_encoder(text)
    if family in GEMMA4:
        _check_gemma4(text)
    # With "vision", only an image's tokens see later ones.
    ahead = text.get("use_bidirectional_attention") or (pools and text.get("is_causal") is False)
    if ahead and family not in ENCODERS and not (ahead == "vision" and family in GEMMA4):
        raise not_served("bidirectional attention is not served in a decoder", _SERVED)
    rope = text.get("rope_parameters") or text.get("rope_scaling")
    long = isinstance(rope, dict) and "longrope" in (rope.get("rope_type"), rope.get("type"))
    if long and family != "phi3":
        raise not_served(
            "LongRoPE is not served outside phi3", "use a copy of the model without it"
        )
    if not (pools or generates(config)):
        name = architecture(config) or family
        raise not_served(
            f"{name!r:.60} is not a model that generates text, embeds or reranks", _SERVED
        )


def architecture(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def generates(config: Mapping[str, Any]) -> bool:
    """Whether config.json describes a model with an LM head. An embedder's may do so too."""
    has_head = re.search("CausalLM|ConditionalGeneration", str(config.get("architectures")))
    return config.get("model_type") not in ENCODERS and bool(has_head or not architecture(config))


def _check_encoder(text: Mapping[str, Any]) -> None:
    for setting in "is_decoder", "add_cross_attention":
        if text.get(setting):
            raise not_served(f"an encoder with {setting} is not served", _SERVED)
    positions = text.get("position_embedding_type") or "absolute"
    if positions != "absolute" and text["model_type"] != "modernbert":
        raise not_served(
            f"the position_embedding_type {positions!r:.60} is not served",
            "choose a model with absolute positions, or a ModernBERT",
        )


def _check_gemma4(text: Mapping[str, Any]) -> None:
    embeds = text["model_type"] == "gemma4_text" and text.get("hidden_size_per_layer_input", 256)
    if embeds or text.get("num_kv_shared_layers"):
        raise CakeError(
            "Gemma 4 with per-layer embeddings or a shared KV cache (E2B and E4B) is not served, "
            "because its layers need more than the hidden state from earlier stages; "
            "use a larger Gemma 4, such as 26B-A4B or 31B",
            "UnsupportedModel",
        )
