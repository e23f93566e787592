"""Converts a `StepResult` to and from what a step gave in 0.1.0: a list of tokens, or a str."""

from cake_runtime.batch import PromptScores, StepResult, TokenLogprobs


class Scored(list[int]):
    """A batch's tokens, when some of its rows asked for log-probabilities."""

    def __init__(
        self,
        tokens: list[int],
        scores: dict[int, TokenLogprobs],
        prompt_scores: dict[int, PromptScores] | None = None,
    ) -> None:
        super().__init__(tokens)
        self.scores, self.prompt_scores = scores, prompt_scores or {}


def scores_of(tokens: list[int]) -> dict[int, TokenLogprobs] | None:
    return tokens.scores if isinstance(tokens, Scored) else None


def as_list(result: StepResult) -> list[int]:
    if result.logprobs or result.prompt_logprobs:
        return Scored(result.tokens, result.logprobs, result.prompt_logprobs)
    return result.tokens


def as_result(outcome: list[int] | str) -> StepResult:
    if isinstance(outcome, str):
        return StepResult(error=outcome)
    prompt_scores = outcome.prompt_scores if isinstance(outcome, Scored) else {}
    return StepResult(list(outcome), scores_of(outcome) or {}, prompt_logprobs=prompt_scores)
