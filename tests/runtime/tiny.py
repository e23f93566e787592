"""Tiny random models with unusual configs that expose shortcuts, and helpers to run stages."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cake_planner.batching import blocks_for
from cake_planner.layers import LayerRange
from cake_planner.model.families import canonical_name
from cake_runtime.batch import Chunk
from cake_runtime.model.meta_model import MetaModel
from cake_runtime.model.stage import Stage

BASE = {
    "vocab_size": 301,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
CONFIGS = {
    "llama": {"model_type": "llama", "rope_parameters": LLAMA3_ROPE},
    "llama-tied-biased": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": 4,
    },
    "mistral": {"model_type": "mistral", "sliding_window": 21, "head_dim": 32},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 19,
        "max_window_layers": 2,
        "num_key_value_heads": 1,
    },
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 32,
        "tie_word_embeddings": True,
        "rope_parameters": YARN_ROPE,
    },
}
"""The families with a Llama-style dense layer, for which every backend has a fast path."""

WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"] * 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.2, 1.5, 2.0, 2.5, 3.0],
    "long_factor": [2.0, 4.0, 8.0, 16.0, 32.0, 64.0],
}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
GEMMA = {**WINDOWS, "head_dim": 32, "query_pre_attn_scalar": 8, "final_logit_softcapping": 3.0}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
GEMMA4 = {
    **WINDOWS,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 3.0,
    "use_bidirectional_attention": "vision",
}
ROUTED_IN_GROUPS = {
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
}
GRANITE_SHARED = GRANITE | LOCAL_EXPERTS | {"shared_intermediate_size": 64}
STOCK_CONFIGS = {
    "cohere": {"use_qk_norm": True, "logit_scale": 0.7},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "rope_parameters": YARN_ROPE | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "exaone4": {**WINDOWS, "rope_parameters": LLAMA3_ROPE},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0},
    "gemma3_text": {
        **GEMMA,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0},
        },
    },
    "gemma4_text": {
        **GEMMA4,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma4_unified_text": GEMMA4,
    "glm4": {"head_dim": 32},
    "glm4_moe": {**ROUTED_IN_GROUPS, "head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "gpt_oss": {
        **WINDOWS,
        "head_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.0,
        "rope_parameters": YARN_ROPE,
    },
    "granite": GRANITE,
    "granitemoe": {**GRANITE, "num_local_experts": 5, "num_experts_per_tok": 3},
    "granitemoehybrid": {
        **GRANITE_SHARED,
        "layer_types": LINEAR_ATTENTION["layer_types"],
        "mamba_n_heads": 4,
        "mamba_d_state": 12,
        "mamba_proj_bias": True,
    },
    "granitemoeshared": GRANITE_SHARED,
    "llama4_text": {
        **LOCAL_EXPERTS,
        "head_dim": 16,
        "attention_chunk_size": 21,
        "no_rope_layer_interval": 2,
        "floor_scale": 7,
        "attn_scale": 0.5,
        "intermediate_size_mlp": 128,
        "interleave_moe_layer_step": 2,
        "rope_parameters": LLAMA3_ROPE,
    },
    "minimax_m2": {**LOCAL_EXPERTS, "head_dim": 32, "rotary_dim": 16},
    "ministral": {**WINDOWS, "head_dim": 32},
    "ministral3": {
        "head_dim": 32,
        "sliding_window": 21,
        "max_position_embeddings": 768,
        "rope_parameters": YARN_ROPE
        | {"factor": 128.0, "original_max_position_embeddings": 6, "llama_4_scaling_beta": 0.3},
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 21, "output_router_logits": True},
    "nemotron_h": {
        **ROUTED_IN_GROUPS,
        "layers_block_type": ["mlp", "linear_attention", "full_attention", "moe"],
        "head_dim": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "ssm_state_size": 16,
        "time_step_limit": [0.5, 0.9],
        "moe_shared_expert_intermediate_size": 64,
        "moe_latent_size": 32,
    },
    "olmo2": {},
    "olmo3": {
        **WINDOWS,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": YARN_ROPE,
        },
    },
    "phi3": {
        "sliding_window": 21,
        "rope_parameters": LONG_ROPE,
        "original_max_position_embeddings": 70,
    },
    "qwen3_5_text": {**LINEAR_ATTENTION, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {**LINEAR_ATTENTION, **EXPERTS, "shared_expert_intermediate_size": 32},
    "qwen3_moe": {**EXPERTS, "mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_next": {**LINEAR_ATTENTION, **EXPERTS, "shared_expert_intermediate_size": 32},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 21},
    "starcoder2": {"sliding_window": 21},
}
ALL_CONFIGS = CONFIGS | {
    family: {"model_type": family, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | config
    for family, config in STOCK_CONFIGS.items()
}
BLOCKS = 64
STATE_SLOTS = 4


def greedy(model, prompt, count, **options):
    """transformers' greedy reply to a list of tokens, and its unprocessed logits at each step."""
    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        do_sample=False,
        max_new_tokens=count,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits)


def tiny_model(name, **overrides):
    """Every parameter is random, norms and biases too, so that a test notices a missing one."""
    config = AutoConfig.for_model(**copy.deepcopy(BASE | ALL_CONFIGS[name] | overrides))
    # Of transformers' attention functions, only the eager one has soft caps.
    attention = None if name in CONFIGS else "eager"
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation=attention
    )
    return randomised(model)


def randomised(model):
    generator, saved = torch.Generator().manual_seed(0), model.state_dict()
    for path, tensor in (*model.requires_grad_(False).named_parameters(), *model.named_buffers()):
        if path in saved:
            # Decay slowly, or else a recurrent layer would forget a wrong state in a few tokens.
            gain = "norm" in path or path.endswith(("scale", "scalar", ".D"))
            mean = -3.0 if "A_log" in path else float(tensor.mean()) if gain else 0.0
            tensor.normal_(mean, 0.12, generator=generator)
    return model.eval()


class MemoryWeights:
    def __init__(self, model):
        self.tensors = {canonical_name(name): x for name, x in model.state_dict().items()}
        self.names_read = set()

    def shape(self, name):
        return tuple(self.tensors[name].shape) if name in self.tensors else None

    def read(self, name, start=0, stop=None):
        self.names_read.add(name)
        return self.tensors[name][start:stop].clone()


def stages_of(model, make_backend, split=("0", "1-2", "3")):
    """Returns a loaded stage and its layers for each range. `make_backend` takes a MetaModel."""
    stages = []
    for layers in map(LayerRange.parse, split):
        stage = Stage(make_backend(MetaModel(model.config.to_dict())), MemoryWeights(model))
        stage.hold([layers], BLOCKS, slots=STATE_SLOTS)
        stages.append((stage, layers))
    return stages


def random_prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(301, (length,), generator=generator).tolist() for length in lengths]


def staged_logits(stages, prompts, chunk_tokens):
    """Returns the logits at every position. Prompts share batches, and KV blocks are shuffled."""
    free = torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(2)).tolist()
    block_tables = [[free.pop() for _ in range(blocks_for(len(prompt)))] for prompt in prompts]
    logits = [[] for _ in prompts]
    for start in range(0, max(map(len, prompts)), chunk_tokens):
        chunks = {}
        for index, prompt in enumerate(prompts):
            if tokens := prompt[start : start + chunk_tokens]:
                block_table = block_tables[index][: blocks_for(start + len(tokens))]
                chunks[index] = Chunk(tokens, start, block_table, samples=len(tokens), slot=index)
        output = None
        for stage, layers in stages:
            output = stage.forward(layers, list(chunks.values()), output)
        pieces = output.float().cpu().clone().split([chunk.samples for chunk in chunks.values()])
        for index, piece in zip(chunks, pieces, strict=True):
            logits[index].append(piece)
    return torch.cat([piece for pieces in logits for piece in pieces])


def reference_logits(model, prompts):
    return torch.cat([model(torch.tensor([p]), use_cache=False).logits[0] for p in prompts])
