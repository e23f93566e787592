"""The suite for LoRA adapters: what they cost against the same server without any."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.models import MODEL, folder_of
from benchmarks.peers import STEPS
from benchmarks.rows import ROUNDS, Row, best_of
from benchmarks.server import BARE, Server, concurrent_rate
from benchmarks.speed import served

RANK = 16
_BASE = "base"


def adapters(tokens: int = STEPS, rounds: int = ROUNDS, model: str = MODEL) -> Iterator[Row]:
    start = partial(served, *BARE, f"--served-name={_BASE}", model=model)
    with TemporaryDirectory() as folder, start() as plain:
        first, second = (_save(model, Path(folder, name)) for name in ("first", "second"))
        for measure, flags, models, target in (
            (f"One stream with an adapter of rank {RANK}", [first], ["first"], 0.9),
            (
                "16 streams over two adapters and the base",
                [first, second],
                (["first", "second", _BASE] * 6)[:16],
                None,
            ),
        ):
            with start(*flags) as adapted:
                ours, theirs = best_of(
                    partial(_rate, adapted, models, tokens),
                    partial(_rate, plain, [_BASE] * len(models), tokens),
                    rounds=rounds,
                )
            yield Row(measure, ours, "no adapter", theirs, at_least=target)


def _rate(server: Server, models: Sequence[str], tokens: int) -> float:
    replies = server.ask_concurrently(len(models), steps=tokens, models=models)
    if (answered := [reply.model for reply in replies]) != list(models):
        raise RuntimeError(f"{models} were asked for, but {answered} have answered")
    return concurrent_rate(replies)


def _save(model: str, folder: Path) -> str:
    """Returns the flag for an adapter on every linear. It is weak, so that replies stay long."""
    torch.manual_seed(len(folder.name))
    base = AutoModelForCausalLM.from_pretrained(folder_of(model))
    adapted = get_peft_model(base, LoraConfig(r=RANK, target_modules="all-linear"))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.005)
    adapted.save_pretrained(folder)
    return f"--adapter={folder.name}={folder}"
