"""The routes of Ollama's API that describe the model."""

import hashlib
from datetime import UTC, datetime

from aiohttp import web

from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.service import GenerationService
from cake_runtime.api.json_stream import send_json
from cake_runtime.api.ollama.writer import API_VERSION

_INFILL_MARK = "{# .Suffix #}"
"""Continue sends a suffix only if the template names Ollama's variable for it."""


def routes(service: GenerationService) -> list[web.RouteDef]:
    async def tags(http: web.Request) -> web.StreamResponse:
        return await send_json(http, {"models": [_listed(service)]})

    async def version(_: web.Request) -> web.Response:
        return web.json_response({"version": API_VERSION})

    async def embed(_: web.Request) -> web.Response:
        raise ApiError("this model writes text, and makes no embeddings; use /api/chat")

    return [
        web.post("/api/show", service.answering(lambda given, ignored: _shown(service))),
        web.post("/api/embed", embed),
        web.get("/api/tags", tags),
        web.get("/api/ps", tags),
        web.get("/api/version", version),
    ]


def _listed(service: GenerationService) -> Json:
    config = service.pipeline.serving_config
    shape, workload = config.shape, config.workload
    quantization = shape.format or (workload.quantization != "none" and workload.quantization)
    return {
        "name": service.model,
        "model": service.model,
        "modified_at": datetime.fromtimestamp(service.started, UTC),
        "size": memory.weight_bytes(shape, workload, [LayerRange(0, shape.layer_count - 1)]),
        "digest": hashlib.sha256(f"{service.model}@{shape.revision}".encode()).hexdigest(),
        "context_length": service.context,
        "details": {
            "parent_model": "",
            "format": "gguf" if shape.format == "gguf" else "safetensors",
            "family": shape.family,
            "families": [shape.family],
            "parameter_size": "",
            "quantization_level": quantization or workload.dtype,
        },
    }


def _shown(service: GenerationService) -> Json:
    listed, shape = _listed(service), service.pipeline.serving_config.shape
    tokenizer = service.tokenizer
    capabilities = {
        "completion": True,
        "tools": tokenizer.chat_template,
        "thinking": tokenizer.dialect.thinking,
        "insert": tokenizer.can_infill,
    }
    return {
        "modified_at": listed["modified_at"],
        "details": listed["details"],
        "modelfile": "",
        "parameters": f"num_ctx {service.context}",
        "template": tokenizer.chat_template + _INFILL_MARK * tokenizer.can_infill,
        "capabilities": [name for name, has in capabilities.items() if has],
        "model_info": {
            "general.architecture": shape.family,
            "general.basename": service.model,
            f"{shape.family}.context_length": service.context,
            f"{shape.family}.block_count": shape.layer_count,
            f"{shape.family}.embedding_length": shape.hidden_size,
            f"{shape.family}.vocab_size": shape.vocab_size,
        },
    }
