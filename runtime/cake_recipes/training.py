"""Runs any recipe's trainer: resumes, adds the callbacks, trains, evaluates, saves and pushes."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec
import torch
from peft import PeftModel
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import sort_checkpoints

from cake_planner.errors import CakeError
from cake_recipes.origin import RunOrigin, new_origin
from cake_recipes.settings import Recipe
from cake_recipes.telemetry import reporting
from cake_telemetry.settings import TelemetrySettings

log = logging.getLogger(__name__)

# A push to the Hub skips names that start with an underscore.
ORIGIN_FILE = "_run.json"
WANDB_FOLDER = "_wandb"
ADAPTER_FOLDER = "adapter"


class TrainingRun(NamedTuple):
    folder: Path
    origin: RunOrigin
    checkpoint: str | None


def find_run(recipe: Recipe, arguments: TrainingArguments) -> TrainingRun:
    """Resumes the run whose checkpoints are in the output folder, or else starts a new run."""
    folder = Path(str(arguments.output_dir))
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise CakeError(f"user {os.getuid()} cannot write to {folder}; set the job's runAsUser")
    named = arguments.resume_from_checkpoint or None
    origin = new_origin(recipe, named, folder)
    complete = [path for path in sort_checkpoints(str(folder)) if _is_complete(Path(path))]
    # The run's own checkpoints win over a named one, to which each retry would otherwise return.
    if complete:
        stored = _stored_origin(folder) or msgspec.structs.replace(
            origin, resume_from_checkpoint=None
        )
        if changes := origin.changes_since(stored):
            raise CakeError(
                f"{folder} holds checkpoints of another run ({', '.join(changes)}); "
                "choose another output_dir, or delete them"
            )
        return TrainingRun(folder, stored, complete[-1])
    if named and not _is_complete(Path(named)):
        raise CakeError(f"{named} is not a whole checkpoint; name a checkpoint-N folder")
    return TrainingRun(folder, origin, named)


def _stored_origin(folder: Path) -> RunOrigin | None:
    if not (path := folder / ORIGIN_FILE).exists():
        return None
    try:
        return msgspec.json.decode(path.read_bytes(), type=RunOrigin)
    except msgspec.DecodeError as error:
        raise CakeError(f"cannot read {path}: {error}; delete it to resume unchecked") from None


def train(trainer: Trainer, run: TrainingRun, telemetry: TelemetrySettings) -> None:
    with reporting(telemetry, run.origin, trainer.is_world_process_zero()) as callbacks:
        for callback in callbacks:
            trainer.add_callback(callback)
        _train_and_save(trainer, run)


def _train_and_save(trainer: Trainer, run: TrainingRun) -> None:
    if trainer.is_world_process_zero():
        (run.folder / ORIGIN_FILE).write_bytes(msgspec.json.encode(run.origin))
        log.info("Starting from %s", run.checkpoint or run.origin.recipe["model"])
    with _wandb_run(trainer, run):
        metrics = _train_remaining_steps(trainer, run)
        if trainer.is_fsdp_enabled:
            _log_shard(trainer)
            # With sharded checkpoints, save_model would write nothing.
            trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        if trainer.eval_dataset is not None:
            metrics |= trainer.evaluate()
        trainer.save_metrics("all", metrics, combined=False)
        if isinstance(trainer.model, PeftModel):  # It can then be served in either form.
            if trainer.is_world_process_zero():
                trainer.model.save_pretrained(str(run.folder / ADAPTER_FOLDER))
            trainer.model = trainer.model.merge_and_unload()
        trainer.save_model()  # With push_to_hub, this pushes too.
    if trainer.is_world_process_zero():
        # safetensors makes its files readable only by the owner, but a server may run as another
        # user.
        adapter = run.folder.glob(f"{ADAPTER_FOLDER}/*.safetensors")
        for weights in (*run.folder.glob("*.safetensors"), *adapter):
            shutil.copymode(run.folder / "config.json", weights)
        log.info("Saved the model in %s", run.folder)


class _NoStepsLeft(Exception):
    pass


class _StopIfFinished(TrainerCallback):
    """Stops a finished run: resumed in mid-epoch, the trainer would take one step too many."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if state.global_step >= state.max_steps:
            raise _NoStepsLeft


def _train_remaining_steps(trainer: Trainer, run: TrainingRun) -> dict[str, float]:
    trainer.add_callback(_StopIfFinished())
    try:
        return dict(trainer.train(resume_from_checkpoint=run.checkpoint).metrics)
    except _NoStepsLeft:  # This happens when a job is retried because its push failed.
        if trainer.is_world_process_zero():
            log.warning(
                "No steps were left after %s, so nothing was trained; "
                "to train with other settings, choose another output_dir",
                run.checkpoint,
            )
        if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
            trainer._load_best_model()
        return {}


def _log_shard(trainer: Trainer) -> None:
    weights = list(cast(torch.nn.Module, trainer.model).parameters())
    held = sum((w.to_local() if isinstance(w, DTensor) else w).numel() for w in weights)
    total = sum(w.numel() for w in weights)
    log.info("Process %d held %d of %d parameters", trainer.args.process_index, held, total)


def _is_complete(checkpoint: Path) -> bool:
    """The trainer writes its state file last, so an interrupted save leaves no valid one."""
    with suppress(OSError, ValueError):
        return bool(json.loads((checkpoint / "trainer_state.json").read_bytes()))
    return False


@contextmanager
def _wandb_run(trainer: Trainer, run: TrainingRun) -> Iterator[None]:
    """Opens the W&B run that the trainer logs to, so that a resumed job continues its charts."""
    if "wandb" not in (trainer.args.report_to or ()) or not trainer.is_world_process_zero():
        yield
        return
    import wandb

    (folder := run.folder / WANDB_FOLDER).mkdir(exist_ok=True)
    try:
        opened = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "cake"),
            name=trainer.args.run_name or run.folder.name,
            id=os.environ.get("WANDB_RUN_ID", run.origin.id),
            resume="allow",
            dir=folder,
        )
    except wandb.Error as error:
        raise CakeError(f"W&B: {error}; correct WANDB_API_KEY, or pass --report_to none") from None
    with opened:
        yield
