"""Hands a checkpoint's config.json to transformers."""

from collections.abc import Collection
from typing import Any


def loadable(setting: Any, without: Collection[str] = ()) -> Any:
    """Returns a copy without these keys, and without any choice of kernels, at any depth.

    Some names of kernels would fetch code from the Hub.
    """
    match setting:
        case {"__float__": "Infinity" | "-Infinity" as text}:  # How transformers saves these.
            return float(text)
        case dict():
            kept = (key for key in setting if not str(key).endswith("_implementation"))
            return {key: loadable(setting[key], without) for key in kept if key not in without}
        case list():
            return [loadable(item, without) for item in setting]
    return setting


def build_failure(what: str, error: Exception) -> str:
    """The message for whatever transformers raised: the type depends on the faulty field."""
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    return (
        f"transformers cannot build {what} of this config.json ({cause:.300}); restore the "
        "original file, or upgrade transformers"
    )
