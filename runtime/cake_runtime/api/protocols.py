"""What a master and a gateway both need of each client protocol."""

from cake_planner.schema.master_status import Task
from cake_runtime.api.anthropic import request as anthropic
from cake_runtime.api.anthropic import writer as anthropic_writer
from cake_runtime.api.generation.adapter import Translate
from cake_runtime.api.ollama import request as ollama
from cake_runtime.api.ollama import writer as ollama_writer
from cake_runtime.api.openai import request as openai
from cake_runtime.api.pooling import embeddings, rerank
from cake_runtime.api.pooling.request import Translate as PoolingTranslate

GENERATING: dict[str, tuple[Translate, str]] = {
    "/v1/chat/completions": (openai.translate_chat, "chat"),
    "/api/v1/chat/completions": (openai.translate_chat, "chat"),
    "/v1/completions": (openai.translate_completion, "text_completion"),
    "/v1/messages": (anthropic.translate, "chat"),
    "/api/chat": (ollama.translate_chat, "chat"),
    "/api/generate": (ollama.translate_generate, "text_completion"),
}
"""By path: how a body is translated, and the name of the operation in telemetry. The Responses API
is apart, because it needs a store."""
ERROR_BODIES = anthropic_writer.ERROR_BODIES | ollama_writer.ERROR_BODIES
POOLING: dict[str, tuple[PoolingTranslate, Task]] = {
    "/v1/embeddings": (embeddings.translate_openai, "embed"),
    "/embeddings": (embeddings.translate_openai, "embed"),
    "/api/embed": (embeddings.translate_ollama, "embed"),
    "/api/embeddings": (embeddings.translate_old_ollama, "embed"),
    **dict.fromkeys(
        ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking"), (rerank.translate, "rerank")
    ),
}
"""By path: how a body is translated, and the task that the model must have."""
