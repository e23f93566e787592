"""`cake inspect`: prints a model's shape. The operator's inspection Job runs it too."""

from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.hub import read_model
from cake_planner.model.shape import Inspection, model_shape
from cake_planner.schema.feature_levels import FEATURE_LEVEL
from cake_runtime.cli import options
from cake_runtime.imports import import_transformers_for_tokenizers

_MAX_MESSAGE_CHARACTERS = 600
"""Even with JSON escapes, this fits in the 4,096 bytes of a pod's termination message."""


def inspect(
    model: Annotated[str, Argument(help=options.MODEL_HELP)],
    revision: options.Revision = None,
    report: Annotated[
        Path | None, Option(help="Also write the shape, or the error, to this file.")
    ] = None,
) -> None:
    """Print a model's shape as JSON without reading its weights.

    It refuses what a master would refuse, such as a model without a usable tokenizer.
    """
    try:
        checkpoint = read_model(model, revision)
        checkpoint.require_whole(model)
        shape = model_shape(checkpoint)
        _load_tokenizer(model, checkpoint)
    except CakeError as error:
        _write(
            report, Inspection(reason=error.reason, message=str(error)[:_MAX_MESSAGE_CHARACTERS])
        )
        raise
    _write(report, Inspection(shape, feature_level=FEATURE_LEVEL))
    print(msgspec.json.format(msgspec.json.encode(shape)).decode())


def _load_tokenizer(model: str, checkpoint: Checkpoint) -> None:
    import_transformers_for_tokenizers()
    from cake_runtime.api.text.tokenizer import Tokenizer  # It is slow to import.

    Tokenizer(model, checkpoint)


def _write(report: Path | None, inspection: Inspection) -> None:
    if report:
        report.write_bytes(inspection.encode())
