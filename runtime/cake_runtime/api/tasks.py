"""Tells clients what a model of each task does. No I/O."""

from cake_planner.schema.master_status import Task
from cake_runtime.api.errors import ApiError

_DOES = {
    "generate": "writes text",
    "embed": "makes embeddings",
    "rerank": "reranks documents",
}
_DOES_NOT = {
    "generate": "writes no text",
    "embed": "makes no embeddings",
    "rerank": "does not rerank documents",
}
_ROUTES = {
    "generate": "/v1/chat/completions, /v1/responses, /v1/messages or /api/chat",
    "embed": "/v1/embeddings or /api/embed",
    "rerank": "/v1/rerank",
}
_KINDS = {"generate": "a chat model", "embed": "an embedding model", "rerank": "a reranker"}


def wrong_task(model: str, task: Task, wanted: Task) -> ApiError:
    return ApiError(
        f"{model} {_DOES[task]}, and {_DOES_NOT[wanted]}; use it with {_ROUTES[task]}, or use "
        f"{_KINDS[wanted]}",
        "model",
        "wrong_task",
    )


def capabilities(task: Task, images: bool) -> list[str]:
    """In Ollama's words, which have none for a reranker."""
    own = {"generate": "completion", "embed": "embedding", "rerank": "rerank"}[task]
    return [own, *["vision"] * images]
