"""The entries of `/v1/models`. No I/O."""

from collections.abc import Mapping
from datetime import UTC, datetime

from cake_runtime.api.generation.leniency import Json


def model_card(
    name: str,
    created: int,
    context: int | None,
    headers: Mapping[str, str],
    parent: str | None = None,
) -> Json:
    """`parent` is the base of a LoRA adapter, as in vLLM."""
    card = {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "cake",
        "max_model_len": context,
    } | ({"parent": parent} if parent else {})
    if "anthropic-version" not in headers:
        return card
    # Anthropic's clients ask at the same path.
    created_at = datetime.fromtimestamp(created, UTC).isoformat()
    return card | {"type": "model", "display_name": name, "created_at": created_at}


def model_list(cards: list[Json]) -> Json:
    return {"object": "list", "data": cards, "has_more": False}
