"""Benchmarks one GPU with real models' shapes and random weights, so it needs no checkpoint.

Prints the share of the GPU's measured memory bandwidth that one stream reaches, and the speed
relative to transformers' `generate`. `--tiny` runs toy models on the CPU, to test the script.
"""

import argparse
import gc
import logging
import random
import statistics
import sys
import time
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM

from cake_planner.batching import blocks_for
from cake_planner.layers import LayerRange
from cake_planner.model.formats import int4_bytes
from cake_runtime.batch import NOT_FINITE, Chunk
from cake_runtime.model.choose_backend import choose_backend
from cake_runtime.model.cuda.selftest.probe_model import RandomWeights
from cake_runtime.model.lora import LoraWeights
from cake_runtime.model.meta_model import EMBEDDING, HEAD, MetaModel
from cake_runtime.model.sampler import sample
from cake_runtime.model.stage import Stage

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
}
GEMMA_3_27B = {
    "model_type": "gemma3_text",
    "vocab_size": 262208,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "query_pre_attn_scalar": 168,
    "sliding_window": 1024,
    "max_position_embeddings": 131072,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
TINY = {"vocab_size": 256, "hidden_size": 512, "intermediate_size": 64, "num_hidden_layers": 1}
TRANSFORMERS_TARGET = 2.0
ADAPTER_RANK, ADAPTER_TARGET = 16, 0.9
ROUNDS = 3
STREAMS = 32
GIB = 1 << 30


@dataclass(frozen=True)
class Row:
    config: dict
    quantization: str
    goal: float | None
    """The share of the memory bandwidth limit that one stream should reach."""


ROWS = {
    "dense": Row(LLAMA_3_8B, "none", 0.85),
    "int4": Row(LLAMA_3_8B, "int4", 0.65),
    "gemma": Row(GEMMA_3_27B, "none", 0.80),
    "mixture": Row(QWEN3_30B_A3B, "none", 0.60),
    "int8": Row(LLAMA_3_8B, "int8", None),
    "mixture-int4": Row(QWEN3_30B_A3B, "int4", None),
}


def seconds(work, device):
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def bandwidth(device, size):
    """Measures bytes per second: the better of a sum and a copy, which moves the buffer twice."""
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)

    def best(work):
        return min(seconds(lambda: [work() for _ in range(10)], device) for _ in range(5)) / 10

    return max(size / best(source.sum), 2 * size / best(lambda: target.copy_(source)))


def bytes_per_token(meta_model, dtype, context, quantization="none"):
    """Counts what a decode step reads: the head, the layers' active weights and the KV cache."""
    total = 2 * meta_model.layer_count * meta_model.kv_heads * meta_model.head_dim * context
    total *= dtype.itemsize
    for name, weight in meta_model.skeleton.named_parameters(remove_duplicate=False):
        count = 0 if name.startswith(EMBEDDING) else weight.numel()
        if ".experts." in name:
            count = count // len(weight) * meta_model.config.num_experts_per_tok
        if quantization == "none" or not ("_proj" in name or name.startswith(HEAD)):
            total += count * dtype.itemsize
        else:
            total += int4_bytes(count) if quantization == "int4" and "_proj" in name else count
    return total


def fitted(config, dtype):
    """Cuts the config to as many layers as fit on the GPU unquantised, as transformers needs."""
    model = MetaModel(config).skeleton
    layer = sum(weight.numel() for weight in model.model.layers[0].parameters())
    spare = (
        torch.cuda.mem_get_info()[0] - 2 * GIB - 3 * model.lm_head.weight.numel() * dtype.itemsize
    )
    room = int(spare / dtype.itemsize / (1.2 * layer))  # Allow a fifth more for the KV cache.
    return config | {"num_hidden_layers": max(1, min(room, config["num_hidden_layers"]))}


def random_adapter(meta_model):
    """It changes every linear of every layer, and weakly enough to keep the logits finite."""
    return {
        name: LoraWeights(
            torch.randn(ADAPTER_RANK, linear.in_features) * linear.in_features**-0.5,
            torch.randn(linear.out_features, ADAPTER_RANK) / 100,
        )
        for name, linear in meta_model.skeleton.model.layers.named_modules(prefix="model.layers")
        if isinstance(linear, torch.nn.Linear)
    }


def cake_rates(meta_model, device, dtype, quantization, prompt, tokens, adapters=()):
    """Returns a stage's tokens per second, with sampling: prefill, one stream, and many streams.

    Every stream uses the last of `adapters`.
    """
    backend = choose_backend(meta_model, device, dtype, quantization, eager=False)
    stage = Stage(backend, RandomWeights(meta_model, device))
    layers = LayerRange(0, meta_model.layer_count - 1)
    blocks_per_stream = blocks_for(prompt + tokens)
    stage.hold([layers], STREAMS * blocks_per_stream, adapters=adapters)
    if backend.lost_paths:
        sys.exit(f"FAILED: fast paths were lost: {backend.lost_paths}")
    block_tables = [
        range(stream * blocks_per_stream, (stream + 1) * blocks_per_stream)
        for stream in range(STREAMS)
    ]

    def step(chunks):
        for chunk in chunks if adapters else ():
            chunk.adapter = len(adapters)
        return sample(stage.forward(layers, chunks, None), chunks).tokens

    def prefill(block_table):
        text = random.Random(block_table[0]).choices(range(meta_model.config.vocab_size), k=prompt)
        return step([Chunk(text, 0, list(block_table[: blocks_for(prompt)]), 1)])[0]

    def decode(last, count):
        for position in range(prompt, prompt + count):
            chunks = [
                Chunk([token], position, list(block_table[: blocks_for(position + 1)]), samples=1)
                for token, block_table in zip(last, block_tables, strict=False)
            ]
            last = step(chunks)
            if NOT_FINITE in last:
                sys.exit("The logits are not finite, so a kernel is wrong; run pytest tests/gpu.")

    def rate(count, work):
        work()
        return count / statistics.median(seconds(work, device) for _ in range(ROUNDS))

    firsts = [prefill(block_table) for block_table in block_tables]
    return (
        rate(prompt, lambda: prefill(block_tables[0])),
        rate(tokens, lambda: decode(firsts[:1], tokens)),
        rate(STREAMS * (tokens // 4), lambda: decode(firsts, tokens // 4)),
    )


def transformers_rate(config, device, dtype, prompt, tokens):
    """Returns transformers' decode rate with its default attention, experts and KV cache."""
    with device:
        model = AutoModelForCausalLM.from_config(MetaModel(config).config, dtype=dtype).eval()
    model.generation_config.eos_token_id = None
    inputs = torch.ones(1, prompt, dtype=torch.long, device=device)

    def timed(count):
        options = {"attention_mask": torch.ones_like(inputs), "do_sample": False}
        return seconds(lambda: model.generate(inputs, max_new_tokens=count, **options), device)

    timed(1 + tokens)
    return tokens / statistics.median(timed(1 + tokens) - timed(1) for _ in range(ROUNDS))


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def verdict(value, target):
    return "met" if value >= target else "MISSED"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help=f"any of {', '.join(ROWS)} (default: the rows that have a goal)"
    )
    parser.add_argument("--tiny", action="store_true", help="run toy models on the CPU")
    parser.add_argument("--quantized", action="store_true", help="also run the rows without a goal")
    parser.add_argument("--no-peer", action="store_true", help="do not compare with transformers")
    parser.add_argument(
        "--no-http", action="store_true", help="skip the HTTP run, which needs the runtime extra"
    )
    options = parser.parse_args(arguments)
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}; choose from {', '.join(ROWS)}")
    if options.tiny:
        device, dtype, where = torch.device("cpu"), torch.float32, "the CPU"
        prompt, tokens, buffer = 8, 32, 1 << 20
    elif torch.cuda.is_available():
        device, where = torch.device("cuda", 0), torch.cuda.get_device_name()
        dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
        prompt, tokens, buffer = 512, 128, GIB
    else:
        sys.exit(f"FAILED: this benchmark needs a GPU, and torch {torch.__version__} sees none")

    speed, peers = bandwidth(device, buffer), {}
    print(f"{where}, {speed / 1e9:.0f} GB/s, torch {torch.__version__}, {dtype}")
    print(f"{tokens} tokens after a prompt of {prompt}; median of {ROUNDS} rounds")
    for name in options.rows or [n for n, row in ROWS.items() if row.goal or options.quantized]:
        free_memory()
        row = ROWS[name]
        config = row.config | TINY if options.tiny else fitted(row.config, dtype)
        meta_model, family = MetaModel(config), config["model_type"]
        limit = speed / bytes_per_token(meta_model, dtype, prompt + tokens // 2, row.quantization)
        prefill, one, many = cake_rates(meta_model, device, dtype, row.quantization, prompt, tokens)
        print(f"{name}: {meta_model.layer_count} of {row.config['num_hidden_layers']} layers")
        print(
            f"  prefill {prefill:.0f}, one stream {one:.1f}, {STREAMS} streams {many:.0f} tokens/s"
        )
        goal = f"; goal {row.goal:.0%}: {verdict(one / limit, row.goal)}" if row.goal else ""
        print(f"  {one / limit:.1%} of the limit of {limit:.1f} tokens/s{goal}", flush=True)
        free_memory()
        if row.goal and row.config is LLAMA_3_8B:
            sizes, adapter = (prompt, tokens), random_adapter(meta_model)
            rates = cake_rates(meta_model, device, dtype, row.quantization, *sizes, [adapter])
            shares = [own / base for own, base in zip(rates, (prefill, one, many), strict=True)]
            print(
                f"  with an adapter: prefill {shares[0]:.1%}, one stream {shares[1]:.1%}, "
                f"{STREAMS} streams {shares[2]:.1%}; target {ADAPTER_TARGET:.0%} for one: "
                + verdict(shares[1], ADAPTER_TARGET),
                flush=True,
            )
            free_memory()
        if not options.no_http:
            from benchmarks.gpu_http import http_rate

            served = http_rate(config, row.quantization, prompt, tokens, device=device.type)
            print(
                f"  over HTTP {served:.1f} tokens/s, {served / limit:.1%} of the limit", flush=True
            )
        if not options.no_peer:
            if family not in peers:
                peers[family] = transformers_rate(config, device, dtype, prompt, tokens // 4)
            ratio, target = one / peers[family], TRANSFORMERS_TARGET
            against = f"{ratio:.2f}x transformers ({peers[family]:.1f} tokens/s in floats)"
            print(f"  {against}; target {target:.0f}x: {verdict(ratio, target)}", flush=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    main()
