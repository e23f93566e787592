"""Stand-ins that replay a real model's greedy replies, and a real draft model's guesses at them."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import fmean

import msgspec
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.models import folder_of
from benchmarks.stand_ins import StandIn
from cake_planner.batching import BLOCK_TOKENS
from cake_planner.model.shape import ModelShape
from cake_runtime.batch import Chunk, StepResult, TokenLogprobs

Prediction = tuple[int, float]
"""A token and its log-probability."""


class Recording(msgspec.Struct, frozen=True):
    prompt: list[int]
    reply: list[int]
    guesses: list[Prediction]
    """The draft model's guess at each token of the reply, given the true tokens before it."""


def acceptance(recordings: Sequence[Recording]) -> float:
    pairs = (pair for r in recordings for pair in zip(r.reply, r.guesses, strict=True))
    return fmean(token == guess for token, (guess, _) in pairs)


class ReplayStandIn(StandIn):
    """Predicts from the tokens in a chunk's KV blocks, so it sees the history that a model would.

    After a history that was not recorded, it gives a recorded prediction at random. Its confidence
    therefore does not tell the master that an earlier guess was wrong.
    """

    def __init__(
        self, shape: ModelShape, delay: float, recordings: Sequence[Recording], is_draft: bool
    ) -> None:
        super().__init__(shape, delay)
        self._predictions = {
            (*r.prompt, *r.reply[:index]): r.guesses[index] if is_draft else (token, 0.0)
            for r in recordings
            for index, token in enumerate(r.reply)
        }
        self._recorded = list(self._predictions.values())
        self._kv_cache: dict[tuple[int, int], int] = {}

    def sample(self, chunks: Sequence[Chunk]) -> StepResult:
        result = StepResult()
        for chunk in chunks:
            slots = [(chunk.blocks[p // BLOCK_TOKENS], p % BLOCK_TOKENS) for p in range(chunk.end)]
            self._kv_cache.update(zip(slots[chunk.start :], chunk.tokens, strict=True))
            history = tuple(self._kv_cache.get(slot, -1) for slot in slots)
            for length in range(chunk.end - chunk.samples + 1, chunk.end + 1):
                token, logprob = self._predict(history[:length])
                if chunk.steering and chunk.steering.top_logprobs is not None:
                    result.logprobs[len(result.tokens)] = TokenLogprobs(logprob, [])
                result.tokens.append(token)
        return result

    def _predict(self, history: tuple[int, ...]) -> Prediction:
        return self._predictions.get(history) or Random(hash(history)).choice(self._recorded)


def recorded(model: str, draft: str, prompts: Sequence[str], tokens: int) -> list[Recording]:
    """The prompts already have the chat template. A recording is made once."""
    folders = folder_of(model), folder_of(draft)
    inputs = json.dumps([*map(str, folders), prompts, tokens])
    file = Path("build", "recordings", f"{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.json")
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(msgspec.json.encode(_record(*folders, prompts, tokens)))
    return msgspec.json.decode(file.read_bytes(), type=list[Recording])


@torch.inference_mode()
def _record(model: Path, draft: Path, prompts: Sequence[str], tokens: int) -> list[Recording]:
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    large, small = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for folder in (model, draft)
    )
    batch = tokenizer(list(prompts), padding=True, return_tensors="pt")
    replies = large.generate(**batch, do_sample=False, max_new_tokens=tokens)
    recordings = []
    for text, reply in zip(prompts, replies[:, batch.input_ids.shape[1] :].tolist(), strict=True):
        if tokenizer.eos_token_id in reply:
            reply = reply[: reply.index(tokenizer.eos_token_id) + 1]
        prompt = tokenizer.encode(text)
        logits = small(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
        logprobs, guesses = (column.tolist() for column in logits.log_softmax(-1).max(-1))
        recordings.append(Recording(prompt, reply, list(zip(guesses, logprobs, strict=True))))
    return recordings
