"""`cake pull`, `cake list` and `cake rm`: manage the models cached on this machine."""

from functools import partial
from pathlib import Path
from typing import Annotated

import huggingface_hub as hub
from rich.console import Console
from typer import Argument, Option, confirm

from cake_planner.errors import CakeError
from cake_planner.model import weight_cache
from cake_planner.model.checkpoint import (
    CONFIG,
    INDEX,
    QUANT_CONFIG,
    TOKENIZER_FILES,
    Checkpoint,
)
from cake_planner.model.gguf.reader import size_text as size_text
from cake_planner.model.hub import (
    gguf_metadata,
    hub_errors,
    in_hub_cache,
    list_files,
    read_hub,
    retrying,
    small_files,
)
from cake_planner.model.pooling_files import settings_files
from cake_planner.model.shape import model_shape
from cake_planner.schema.spec import split_variant
from cake_runtime.cli import options
from cake_runtime.cli.cached_models import cached_as_named, cached_models, served_tensors
from cake_runtime.weights.files import TensorFiles
from cake_runtime.weights.store import TensorStore


def pull(
    model: Annotated[
        str, Argument(help="A Hugging Face Hub id, such as Qwen/Qwen3-0.6B or ORG/NAME:Q4_K_M.")
    ],
    revision: options.Revision = None,
) -> None:
    """Download a model from the Hugging Face Hub for offline use.

    If serving it has put weights in the weight cache, only the rest is downloaded, to that cache.
    """
    checkpoint = read_hub(model, revision)
    model_shape(checkpoint)  # Rejects an unsupported model before the download.
    checkpoint.require_whole(model)
    commit, names = checkpoint.revision, checkpoint.weight_files
    store = TensorStore(weight_cache.folder(model, commit))
    with weight_cache.cache_errors():
        for duplicate in store.paths_of(n for n in names if in_hub_cache(model, commit, n)):
            duplicate.unlink(missing_ok=True)
    if store.paths_of(names):
        folder, size = _complete_weight_cache(model, checkpoint)
    else:
        folder, size = _download_files(model, revision, checkpoint)
    print(f"{model} is in {folder} ({size_text(size)})")


def list_models() -> None:
    """List the models in the Hub cache and the weight cache."""
    if not (found := cached_models()):
        print("No model is cached. Get one with `cake pull ORG/NAME`.")
        return
    rows = [("MODEL", "CACHE", "SIZE", "STATE")]
    rows += [(cached.model, cached.cache, size_text(cached.size), cached.state) for cached in found]
    width = max(len(row[0]) for row in rows)
    for model, cache, size, state in rows:
        print(f"{model:{width}}  {cache:5}  {size:>10}  {state}")


def rm(
    model: Annotated[str, Argument(help="The model's name, as `cake list` shows it.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
) -> None:
    """Delete every revision of a model, or of one GGUF variant, from both caches."""
    if not (matches := cached_as_named(model)):
        raise CakeError(f"no cache holds {model}, and nothing else is deleted; see `cake list`")
    for cached in matches:
        print(f"{cached.folder} ({size_text(cached.size)})")
    if not (yes or confirm(f"Delete {model}?")):
        print("Nothing was deleted.")
        return
    for cached in matches:
        cached.delete()
    print(f"Deleted {model}.")


def _complete_weight_cache(model: str, checkpoint: Checkpoint) -> tuple[Path, int]:
    if checkpoint.shards:
        gguf_metadata(model, checkpoint)
    else:
        small_files(model, checkpoint.revision, TOKENIZER_FILES)
    tensors = served_tensors(checkpoint)
    with Console(stderr=True).status("checking the cache") as status:
        TensorFiles(model, checkpoint).fetch(tensors, lambda _, doing: status.update(doing))
    return weight_cache.folder(model, checkpoint.revision), sum(t.end - t.start for t in tensors)


def _download_files(model: str, revision: str | None, checkpoint: Checkpoint) -> tuple[Path, int]:
    commit, names = checkpoint.revision, checkpoint.weight_files
    if not checkpoint.shards:
        small = {CONFIG, INDEX, QUANT_CONFIG, *TOKENIZER_FILES}
        listed = list_files(model, commit)[1].names
        names = sorted({*small.intersection(listed), *settings_files(listed)}) + names
    files = [retrying(partial(_download, model, commit, name)) for name in names]
    # huggingface_hub caches a branch's commit only when a file is requested by the branch's name.
    retrying(partial(_download, model, revision, names[0]))
    return files[0].parent, sum(file.stat().st_size for file in files)


def _download(model: str, revision: str | None, name: str) -> Path:
    with hub_errors(model):
        return Path(hub.hf_hub_download(split_variant(model)[0], name, revision=revision))
