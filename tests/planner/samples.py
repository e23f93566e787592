"""Sample checkpoints, stored as sparse files, and sample Nodes with NVIDIA's labels."""

import json
import math
from typing import NamedTuple

from cake_planner.model.checkpoint import Checkpoint, TensorInfo
from cake_planner.model.shape import model_shape

TINY = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": 512,
}
LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
LLAMA_8B = LLAMA_70B | {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
}
LLAMA_1B = LLAMA_8B | {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
}
QWEN_32B = LLAMA_70B | {
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 27648,
    "num_attention_heads": 40,
    "vocab_size": 152064,
}


class Card(NamedTuple):
    product: str
    mib: int
    gigahertz: float
    """The approximate boost clock."""


CARDS = [
    Card("NVIDIA-GeForce-RTX-3060", 12288, 2.1),
    Card("NVIDIA-GeForce-RTX-3090", 24576, 2.1),
    Card("NVIDIA-GeForce-RTX-4090", 24564, 3.1),
    Card("Tesla-T4", 15360, 1.6),
    Card("NVIDIA-L4", 23034, 2.0),
    Card("NVIDIA-A10G", 23028, 1.7),
    Card("NVIDIA-L40S", 46068, 2.5),
    Card("NVIDIA-A100-SXM4-40GB", 40960, 1.4),
    Card("NVIDIA-A100-SXM4-80GB", 81920, 1.4),
    Card("NVIDIA-H100-80GB-HBM3", 81559, 2.0),
]


def tensor_shapes(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (hidden,)
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def shape_of(config):
    tensors = {n: TensorInfo("", "BF16", shape, 0, 0) for n, shape in tensor_shapes(config).items()}
    return model_shape(Checkpoint(config, tensors))


def write_header(path, header, data_bytes):
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + data_bytes)


def write_shard(path, shapes):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    write_header(path, header, end)


def write_model(folder, config=TINY, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shapes = tensor_shapes(config)
    if shards == 1:
        write_shard(folder / "model.safetensors", shapes)
        return folder
    files = {
        name: f"model-{i * shards // len(shapes)}.safetensors" for i, name in enumerate(shapes)
    }
    for file in set(files.values()):
        write_shard(folder / file, {n: shape for n, shape in shapes.items() if files[n] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def node(name, product=None, mib=None, gpus=1, *, labels=(), ready="True", offers=(), **spec):
    described = {"product": product, "memory": str(mib), "count": str(gpus)} if product else {}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {f"nvidia.com/gpu.{key}": v for key, v in described.items()} | dict(labels),
        },
        "spec": spec,
        "status": {
            "allocatable": {"memory": "64Gi"}
            | ({"nvidia.com/gpu": str(gpus)} if product else {})
            | dict(offers),
            "conditions": [{"type": "Ready", "status": ready}],
        },
    }


def gpu_pod(name, node, gpus=1, *, resource="nvidia.com/gpu", cluster=None, phase="Running"):
    container = {"name": "main", "image": "main", "resources": {"limits": {resource: str(gpus)}}}
    labels = {"cakecluster.io/cluster": cluster} if cluster else {}
    return {
        "metadata": {"name": name, "namespace": "default", "labels": labels},
        "spec": {"nodeName": node, "containers": [container]},
        "status": {"phase": phase},
    }


def mixed_fleet():
    return [
        node("a100", "NVIDIA-A100-SXM4-80GB", 81920),
        node("l40s", "NVIDIA-L40S", 46068),
        node("twins", "NVIDIA-GeForce-RTX-4090", 24564, 2),
        node("t4", "Tesla-T4", 15360),
        node("drained", "NVIDIA-H100-80GB-HBM3", 81559, unschedulable=True),
        node("control"),
    ]
