"""Adapters for the engine and the scheduler.

Each calls the base class's new method, since a subclass's may lead back to the adapter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from cake_planner.deprecation import when_overridden
from cake_runtime.batch import Chunk, LogitsParams, StepResult
from cake_runtime.compat.results import as_list, as_result
from cake_runtime.link.messages import SendStamp
from cake_runtime.master.engine import Engine
from cake_runtime.master.first_stage import FirstStage
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.logits_state import LogitsState
from cake_runtime.master.ngram_proposer import NgramProposer
from cake_runtime.master.scheduler import Request, Scheduler

_Send = Callable[[int, list[Chunk]], None]
_DRAFTS_BY_MATCH = {0: 0, 2: 0, 3: 1, 4: 3, 6: 5, 12: 5}


def _match(self: Any, tokens: Sequence[int], guesses: Sequence[int], most: int) -> tuple[int, str]:
    return max(_DRAFTS_BY_MATCH), "" if guesses else "".join(map(chr, self.propose(tokens, most)))


@when_overridden(match=_match)
def proposer_propose(self: NgramProposer, tokens: Sequence[int], most: int) -> list[int]:
    length, following = NgramProposer.match(self, tokens, (), most)
    return list(map(ord, following[: _DRAFTS_BY_MATCH[length]]))


def _params(self: Any, *guesses: object) -> Any:
    return self.steering()


# An override knows nothing of guesses, so its request gets none.
@when_overridden(params=_params, masked=lambda self, guesses: 0)
def state_steering(self: LogitsState) -> LogitsParams:
    params = LogitsState.params(self)
    return replace(params, seen=list(params.seen), bias=dict(params.bias))


def _update(self: Any, result: StepResult) -> Any:
    return self.settle(as_list(result)) if result.error is None else self.fail(result.error)


@when_overridden(update=_update)
def scheduler_settle(self: Scheduler, tokens: list[int]) -> list[Request]:
    return Scheduler.update(self, as_result(tokens))


@when_overridden(update=_update)
def scheduler_fail(self: Scheduler, error: str) -> list[Request]:
    return Scheduler.update(self, as_result(error))


def _handle_result(self: Any, batch: int, result: StepResult, stamp: object = None) -> None:
    self.settle(batch, as_list(result) if result.error is None else result.error, stamp)


@when_overridden(handle_result=_handle_result)
def engine_settle(
    self: Engine, batch: int, outcome: list[int] | str, stamp: SendStamp | None = None
) -> None:
    Engine.handle_result(self, batch, as_result(outcome), stamp)


@dataclass(frozen=True)
class _CallbackStage:
    send_batch: _Send


def _start(self: Any, first_stage: FirstStage, blocks: int, depth: int, _: object = None) -> None:
    self.resume(blocks, depth, first_stage.send_batch)


@when_overridden(start=_start)
def engine_resume(
    self: Engine, blocks: int, depth: int, send: _Send, limits: BatchLimits | None = None
) -> None:
    Engine.start(self, cast(FirstStage, _CallbackStage(send)), blocks, depth, limits)
