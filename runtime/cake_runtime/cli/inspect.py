"""`cake inspect`: prints a model's shape. The operator's inspection Job runs it too."""

import os
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from cake_planner.errors import CakeError
from cake_planner.model.adapter_reader import adapter_weights, read_adapters
from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.draft import draft_workload
from cake_planner.model.hub import read_model
from cake_planner.model.memory import workload
from cake_planner.model.shape import Inspection, ModelShape, model_shape
from cake_planner.schema.feature_levels import FEATURE_LEVEL
from cake_runtime.cli import options
from cake_runtime.imports import import_transformers_for_tokenizers
from cake_runtime.weights.adapters import ServedAdapter

_MAX_MESSAGE_CHARACTERS = 600
"""Even with JSON escapes, this fits in the 4,096 bytes of a pod's termination message."""


def inspect(
    model: Annotated[str, Argument(help=options.MODEL_HELP)],
    revision: options.Revision = None,
    report: Annotated[
        Path | None, Option(help="Also write the shape, or the error, to this file.")
    ] = None,
    draft: Annotated[
        str | None,
        Option(
            envvar="CAKE_DRAFT", metavar="MODEL", help="A draft model to check against this one."
        ),
    ] = None,
    draft_revision: Annotated[
        str | None,
        Option(
            envvar="CAKE_DRAFT_REVISION", help="The draft model's branch, tag or commit on the Hub."
        ),
    ] = None,
    adapter: options.Adapters = None,
    images: Annotated[
        bool, Option(envvar="CAKE_IMAGES", help="Check adapters for a master that takes images.")
    ] = True,
) -> None:
    """Print a model's shape as JSON without reading its weights.

    It refuses what a master would refuse, such as a model without a usable tokenizer. The
    shape of a draft model is under the key `draft`, and those of adapters under `adapters`.
    """
    if draft_revision and not draft:
        raise CakeError("--draft-revision needs --draft; set that too")
    try:
        checkpoint = read_model(model, revision)
        checkpoint.require_whole(model)
        shape = model_shape(checkpoint)
        _load_tokenizer(model, checkpoint)
        draft_shape = read_draft(draft, draft_revision, model, checkpoint) if draft else None
        # The operator sets the variable, which an older release ignores.
        given = adapter or os.environ.get("CAKE_ADAPTERS", "").splitlines()
        adapters = read_adapters(given, checkpoint)
        for each in adapters:
            ServedAdapter.of(each, images and bool(shape.vision))
    except CakeError as error:
        _write(
            report, Inspection(reason=error.reason, message=str(error)[:_MAX_MESSAGE_CHARACTERS])
        )
        raise
    shapes, weights = tuple(each.shape for each in adapters), adapter_weights(adapters, checkpoint)
    found = Inspection(shape, feature_level=FEATURE_LEVEL, draft=draft_shape)
    _write(report, msgspec.structs.replace(found, adapters=shapes, adapter_weights=weights))
    shown = msgspec.to_builtins(shape) | ({"draft": draft_shape} if draft_shape else {})
    shown |= {"adapters": shapes, "adapterWeights": weights} if adapters else {}
    print(msgspec.json.format(msgspec.json.encode(shown)).decode())


def read_draft(draft: str, revision: str | None, model: str, checkpoint: Checkpoint) -> ModelShape:
    """Returns the draft model's shape, if it can propose tokens for this model."""
    import_transformers_for_tokenizers()
    from cake_runtime.api.text.draft_vocabulary import check_draft_vocabulary

    try:
        own = read_model(draft, revision)
        own.require_whole(draft)
        shape, target = model_shape(own), model_shape(checkpoint)
        draft_workload(shape, target, workload(target))
        check_draft_vocabulary(model, checkpoint, draft, own)
    except CakeError as error:
        if error.reason == "InvalidDraft":
            raise
        raise CakeError(f"the draft model cannot be used: {error}", error.reason) from None
    # No plan uses these, and the report has little room.
    return msgspec.structs.replace(shape, notes=(), smaller_variants=())


def _load_tokenizer(model: str, checkpoint: Checkpoint) -> None:
    import_transformers_for_tokenizers()
    from cake_runtime.api.text.tokenizer import Tokenizer  # It is slow to import.

    Tokenizer(model, checkpoint)


def _write(report: Path | None, inspection: Inspection) -> None:
    if report:
        report.write_bytes(inspection.encode())
