"""Tiny random models with a vision tower, saved as their makers publish them."""

import copy
import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.runtime import tiny

FAMILIES = ["gemma3", "gemma4", "gemma4_unified", "idefics3", "smolvlm", "mistral3"]
FAMILIES += ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
IMAGE_TOKEN = 3
"""Its id in every family. The tokens that go around an image have the next ones."""
PATCH = 4

_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": PATCH}
_VIT = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 25}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
_QWEN3_VL = {"head_dim": 32, "rope_parameters": _MROPE | {"mrope_section": [7, 5, 4]}}
_QWEN3_5 = {"rope_parameters": _MROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}}
_DEEPSTACK = _QWEN | {"deepstack_visual_indexes": [0, 1]}
_QWEN_IDS = {"vision_start_token_id": 4, "vision_end_token_id": 5, "video_token_id": 6}
_GEMMA4_IDS = {"boi_token_id": 4, "eoi_token_id": 5, "video_token_id": 6, "audio_token_id": 7}
_SMOLVLM = {"model_type": "llama"}, _VIT | {"image_size": 24}, {"pad_token_id": 0}
_CONFIGS = {
    "gemma3": (
        tiny.STOCK_CONFIGS["gemma3_text"] | {"final_logit_softcapping": None},
        _VIT | {"image_size": 40, "vision_use_head": False},
        {"mm_tokens_per_image": 25, "boi_token_index": 4, "eoi_token_index": 5},
    ),
    "gemma4": (
        tiny.STOCK_CONFIGS["gemma4_text"],
        _VIT
        | {"num_key_value_heads": 2, "head_dim": 16, "standardize": True}
        | {"position_embedding_size": 256},
        _GEMMA4_IDS,
    ),
    "gemma4_unified": (
        tiny.STOCK_CONFIGS["gemma4_unified_text"],
        {"patch_size": PATCH, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 80},
        _GEMMA4_IDS,
    ),
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "mistral3": (
        {"model_type": "mistral", "head_dim": 16, "sliding_window": None},
        _VIT | {"image_size": 48, "head_dim": 16, "model_type": "pixtral"},
        {"tie_word_embeddings": False},
    ),
    "qwen3_vl": (_QWEN3_VL, _DEEPSTACK, _QWEN_IDS),
    "qwen3_vl_moe": (_QWEN3_VL | tiny.EXPERTS, _DEEPSTACK, _QWEN_IDS),
    "qwen3_5": (tiny.LINEAR_ATTENTION | _QWEN3_5, _QWEN, _QWEN_IDS),
    "qwen3_5_moe": (tiny.STOCK_CONFIGS["qwen3_5_moe_text"] | _QWEN3_5, _QWEN, _QWEN_IDS),
}
"""The text model's settings, the tower's and the whole model's."""

_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_GEMMA4 = {"patch_size": PATCH, "max_soft_tokens": 70, "pooling_kernel_size": 3}
_TILES = _HALVES | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
_QWEN_PROCESSOR = (
    "Qwen3VLProcessor",
    {},
    "Qwen2VLImageProcessor",
    _HALVES | {"patch_size": PATCH, "size": {"shortest_edge": 256, "longest_edge": 2304}},
)
_PROCESSORS = {
    "gemma3": (
        "Gemma3Processor",
        {"image_seq_length": 25},
        "Gemma3ImageProcessor",
        _HALVES | {"size": {"height": 40, "width": 40}},
    ),
    "gemma4": ("Gemma4Processor", {"image_seq_length": 70}, "Gemma4ImageProcessor", _GEMMA4),
    "gemma4_unified": (
        "Gemma4UnifiedProcessor",
        {"image_seq_length": 70},
        "Gemma4UnifiedImageProcessor",
        _GEMMA4,
    ),
    "idefics3": ("Idefics3Processor", {"image_seq_len": 9}, "Idefics3ImageProcessor", _TILES),
    "smolvlm": ("SmolVLMProcessor", {"image_seq_len": 9}, "SmolVLMImageProcessor", _TILES),
    "mistral3": (
        "PixtralProcessor",
        {"patch_size": PATCH, "spatial_merge_size": 2},
        "PixtralImageProcessor",
        {"patch_size": PATCH, "size": {"longest_edge": 48}},
    ),
}
"""The processor's class and settings, and then the image processor's."""

_GEMMA4_TOKENS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "video_token": "<|video|>",
    "audio_token": "<|audio|>",
}
_TILE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TILE_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_QWEN_MARKUP = _QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>"
_MARKUP = {
    "gemma3": (
        {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "<start_of_image>",
    ),
    **dict.fromkeys(("gemma4", "gemma4_unified"), (_GEMMA4_TOKENS, "<|image|>")),
    **dict.fromkeys(("idefics3", "smolvlm"), (_TILE_TOKENS, "<image>")),
    "mistral3": (["[IMG]", "[IMG_BREAK]", "[IMG_END]"], "[IMG]"),
}
"""The special tokens from IMAGE_TOKEN on, and what the chat template writes for an image."""
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}IMAGE"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def vision_model(family, **text_changes):
    text, vision, own = copy.deepcopy(_CONFIGS[family])
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    image = "image_token_index" if family in ("gemma3", "mistral3") else "image_token_id"
    config = AutoConfig.for_model(
        family,
        text_config=tiny.BASE | ids | text | text_changes,
        vision_config=vision,
        **own | {image: IMAGE_TOKEN},
    )
    model = AutoModelForImageTextToText.from_config(
        config, dtype=torch.float32, attn_implementation="eager"
    )
    return tiny.randomised(model)


def save_vision_model(family, folder, **text_changes):
    """Saves the model with a byte-level tokenizer and its processor's settings, and returns it."""
    model = vision_model(family, **text_changes)
    model.save_pretrained(folder)
    _tokenizer(*_MARKUP.get(family, _QWEN_MARKUP)).save_pretrained(folder)
    processor, settings, images, image_settings = _PROCESSORS.get(family, _QWEN_PROCESSOR)
    named = {"processor_class": processor}
    (folder / "processor_config.json").write_text(json.dumps(named | settings))
    image_settings = named | {"image_processor_type": images} | image_settings
    (folder / "preprocessor_config.json").write_text(json.dumps(image_settings))
    return model


def _tokenizer(special, placeholder):
    named = special if isinstance(special, dict) else {}
    added = ["<pad>", "<s>", "</s>", *(named.values() or special)]
    tokens = [*added, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"<{index}>" for index in range(len(tokens), tiny.BASE["vocab_size"])]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(added)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=named,
        chat_template=_TEMPLATE.replace("IMAGE", placeholder),
    )
