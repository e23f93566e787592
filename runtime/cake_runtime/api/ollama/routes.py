"""The routes of Ollama's API that describe the model."""

import hashlib
from datetime import UTC, datetime

from aiohttp import web

from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.model_service import ModelService
from cake_runtime.api.json_stream import send_json
from cake_runtime.api.ollama.writer import API_VERSION
from cake_runtime.api.tasks import capabilities

_INFILL_MARK = "{# .Suffix #}"
"""Continue sends a suffix only if the template names Ollama's variable for it."""


def routes(service: ModelService) -> list[web.RouteDef]:
    async def tags(http: web.Request) -> web.StreamResponse:
        names = [service.model, *service.pipeline.status().adapters]
        return await send_json(http, {"models": [_listed(service, name) for name in names]})

    async def version(_: web.Request) -> web.Response:
        return web.json_response({"version": API_VERSION})

    return [
        web.post("/api/show", service.answering(lambda given, ignored: _shown(service))),
        web.get("/api/tags", tags),
        web.get("/api/ps", tags),
        web.get("/api/version", version),
    ]


def _listed(service: ModelService, name: str) -> Json:
    config = service.pipeline.serving_config
    shape, workload = config.shape, config.workload
    quantization = shape.format or (workload.quantization != "none" and workload.quantization)
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(service.started, UTC),
        "size": memory.weight_bytes(shape, workload, [LayerRange(0, shape.layer_count - 1)]),
        "digest": hashlib.sha256(f"{name}@{shape.revision}".encode()).hexdigest(),
        "context_length": service.context,
        "task": service.task,
        "capabilities": _capabilities(service),
        "details": {
            "parent_model": "" if name == service.model else service.model,
            "format": "gguf" if shape.format == "gguf" else "safetensors",
            "family": shape.family,
            "families": [shape.family],
            "parameter_size": "",
            "quantization_level": quantization or workload.dtype,
        },
    }


def _capabilities(service: ModelService) -> list[str]:
    tokenizer, found = service.tokenizer, capabilities(service.task, service.pipeline.takes_images)
    more = {
        "tools": tokenizer.chat_template,
        "thinking": tokenizer.dialect.thinking,
        "insert": tokenizer.can_infill,
    }
    return found + [name for name, has in more.items() if has and service.task == "generate"]


def _shown(service: ModelService) -> Json:
    listed, shape = _listed(service, service.model), service.pipeline.serving_config.shape
    tokenizer = service.tokenizer
    return {
        "modified_at": listed["modified_at"],
        "details": listed["details"],
        "modelfile": "",
        "parameters": f"num_ctx {service.context}",
        "template": tokenizer.chat_template + _INFILL_MARK * tokenizer.can_infill,
        "task": listed["task"],
        "capabilities": listed["capabilities"],
        "model_info": {
            "general.architecture": shape.family,
            "general.basename": service.model,
            f"{shape.family}.context_length": service.context,
            f"{shape.family}.block_count": shape.layer_count,
            f"{shape.family}.embedding_length": shape.hidden_size,
            f"{shape.family}.vocab_size": shape.vocab_size,
        },
    }
