"""What the master sends the stages for one step, and what comes back.

A chunk has everything that its step needs. On a link, `link/deltas.py` leaves out what has not
changed.
"""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Literal

from cake_planner.batching import blocks_for
from cake_planner.errors import CakeError
from cake_runtime.bias import Bias

NOT_FINITE = -1
"""Takes the place of a token when its logits hold NaN or infinity."""
MAX_TOP_LOGPROBS = 20

TraceGroup = Literal["stages", "steps"]


@dataclass(frozen=True, slots=True)
class SamplingParams:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """0 turns top-k off."""
    min_p: float = 0.0
    seed: int = 0


@dataclass(frozen=True, slots=True)
class LogitsParams:
    """The penalties, bias and grammar mask for a chunk's logits, and the logprobs to return."""

    repetition_penalty: float = 1.0
    seen: MutableSequence[int] = field(default_factory=list)
    """The tokens that the repetition penalty applies to, besides the chunk's draft tokens."""
    bias: MutableMapping[int, float] = field(default_factory=dict)
    mask: bytes = b""
    """The grammar's bitmask, lowest bit first, where 1 allows a token. Empty allows every token."""
    top_logprobs: int | None = None
    """None asks for no log-probabilities, and 0 for only that of the sampled token."""
    window: int | None = None
    """If set, `seen` is in order, and only this many of the latest tokens are penalised."""
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    """`bias` already includes both penalties. `count` uses them to add the next token's."""
    undrawn: list[int] = field(default_factory=list)
    """The tokens in the bias that have not been sampled, and so have no presence penalty yet."""
    end_tokens: list[int] = field(default_factory=list)
    min_length: int = 0
    """`end_tokens` cannot be sampled at a position below this. A position, unlike a count of the
    reply's tokens, stays right under drafts and async scheduling."""
    draft_masks: list[bytes] = field(default_factory=list)
    """The mask that follows each of the chunk's draft tokens. Without them, `mask` does."""

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ValueError("a repetition penalty needs a window of at least one token")

    @property
    def counts(self) -> bool:
        """Whether each sampled token changes the bias."""
        return bool(self.frequency_penalty or self.presence_penalty)

    def penalised(self, drafts: list[int]) -> Sequence[int]:
        tokens = self.seen[:]
        tokens.extend(drafts)
        return tokens[-self.window :] if self.window else tokens

    def row_mask(self, row: int) -> bytes:
        """The mask of the chunk's sampled row that follows `row` draft tokens."""
        return self.draft_masks[row - 1] if row and self.draft_masks else self.mask

    def row_biases(self, drafts: Iterable[int]) -> Iterator[Mapping[int, float]]:
        """Yields the bias of each sampled row, with the drafts before it counted."""
        params = self
        yield params.bias
        for draft in drafts:
            if self.counts:
                params = replace(params, bias=Bias(params.bias), undrawn=list(params.undrawn))
                params.count(draft)
            yield params.bias

    def count(self, token: int) -> None:
        """Adds the frequency and presence penalties of a newly sampled token to the bias."""
        if self.counts:
            first = token not in self.bias
            if token in self.undrawn:
                first = True
                self.undrawn.remove(token)
            penalty = self.frequency_penalty + first * self.presence_penalty
            self.bias[token] = self.bias.get(token, 0.0) - penalty


def allows(mask: bytes, token: int) -> bool:
    return 0 <= token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)


def may_bar(mask: bytes, tokens: Iterable[int]) -> bool:
    """Whether the mask, if there is one, leaves a token to sample once these are barred."""
    others = bytearray(mask)
    for token in tokens:
        if token < 8 * len(others):
            others[token // 8] &= ~(1 << token % 8)
    return not mask or others.count(0) < len(others)


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """Log-probabilities from the raw logits, before any penalty, bias, mask or temperature."""

    logprob: float
    top: Sequence[tuple[int, float]]


PromptScores = list[TokenLogprobs | None]
"""A score for each of a chunk's `PromptScoring.targets`, or None where the logits hold NaN or
infinity."""


@dataclass(frozen=True, slots=True)
class PromptScoring:
    """Asks for the log-probabilities of prompt tokens."""

    targets: list[int]
    """The token that follows each scored position. Those are the chunk's last positions, apart from
    the sampled ones."""
    top_logprobs: int = 0


@dataclass(frozen=True, slots=True)
class StepResult:
    """The result of one batch: a token for each sampled position, or the reason that it failed."""

    tokens: list[int] = field(default_factory=list)
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)
    """By index into `tokens`, for the requests that asked for them."""
    error: str | None = None
    prompt_logprobs: dict[int, PromptScores] = field(default_factory=dict)
    """By index into the batch's chunks, for those with `scoring`."""
    seconds: Sequence[float] = field(default=(), compare=False)
    """How long each stage took. It is empty if a worker is too old to say."""
    vectors: list[bytes] = field(default_factory=list)
    """From a pooling model, in place of tokens: float32 numbers for each chunk."""
    at_fault: int | None = None
    """The index of the chunk that `error` is about. The others did not run, and can run again."""


class ChunkFailed(CakeError):
    """A batch cannot run because of one chunk, which has this `index`."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message, "WorkerFailed")
        self.index = index


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """The positions of a prompt that take the features of one image, or of one tile of it.

    Those are the positions whose token is the image token. Others may lie between them.
    """

    start: int
    end: int
    digest: bytes
    """A hash of `data`."""
    data: bytes = field(default=b"", repr=False, compare=False)
    """The vision tower's input, which only the first stage gets. `image_inputs.py` describes it."""
    columns: int = 0
    """Under M-RoPE, the tokens in each row of the image. With 0, positions count on as in text."""
    bidirectional: bool = False
    """Whether its tokens all see each other. It must then lie within one chunk."""

    def with_data(self, by_digest: Mapping[bytes, bytes]) -> "ImageSpan":
        return replace(self, data=by_digest.get(self.digest, b""))

    @property
    def rope_shift(self) -> int:
        """What it adds to the RoPE positions after it, since it takes up only its longer side."""
        tokens = self.end - self.start
        return max(self.columns, tokens // self.columns) - tokens if self.columns else 0


@dataclass(frozen=True, slots=True)
class TraceContext:
    parent: str
    """The W3C `traceparent` of a request's prefill or decode span."""
    group: TraceGroup
    """The span group that turns this chunk's spans on: `stages` in prefill, `steps` in decoding."""


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one request. The field names are part of the link's wire format."""

    tokens: list[int]
    start: int
    """The position of the first token. The KV cache holds all the tokens before it."""
    blocks: MutableSequence[int]
    """The request's block table, from position 0 through the last token."""
    samples: int = 0
    """How many of the last positions are sampled: 0 inside a prompt, and several with drafts."""
    sampling: SamplingParams | None = None
    """None means greedy decoding."""
    slot: int = 0
    """The request's slot in the state of recurrent layers. Position 0 resets that state."""
    steering: LogitsParams | None = None
    """The inputs of the logits processors: penalties, logit bias, grammar mask and logprobs."""
    trace: TraceContext | None = None
    follows: int | None = None
    """Set under async scheduling: the index of the request's chunk in the previous batch, which
    has not been sampled yet. This chunk's first token is then a placeholder, its position assumes
    that all of that chunk's drafts are accepted, and its penalties lack that chunk's tokens.
    `resolve_placeholders` corrects all three."""
    window_blocks: MutableSequence[int] | None = None
    """The end of the windowed layers' block table, if they have their own. Like `blocks`, it goes
    through the last token."""
    long_rope: bool = False
    """Whether the request is so long that LongRoPE uses its long factors, at every position."""
    scoring: PromptScoring | None = None
    request: int = 0
    """A number that the request's chunks share, so that only their changes are sent. With 0, the
    chunk is sent whole."""
    speculative: bool = False
    """Whether the first token is a guess, which the request's previous chunk verifies."""
    adapter: int = 0
    """The number of the request's LoRA adapter, counted from 1. With 0, it has none."""
    images: Sequence[ImageSpan] = field(default_factory=list)
    """Those that overlap the chunk, in order."""
    rope_shift: int = 0
    """The sum of `ImageSpan.rope_shift` over the images that end before the chunk."""
    second_segment: int = 0
    """For a pair of texts, the position from which the token type is 1. With 0, there is none."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def scored(self) -> int:
        """How many positions need logits for `scoring`."""
        return len(self.scoring.targets) if self.scoring else 0

    @property
    def drafts(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.samples + 1 :]

    def accepted(self, sampled: Sequence[int]) -> Sequence[int]:
        """The sampled tokens to keep: all up to the first that differs from its draft token."""
        for index, draft in enumerate(self.drafts):
            if sampled[index] != draft:
                return sampled[: index + 1]
        return sampled


def resolve_placeholders(
    chunks: Sequence[Chunk], earlier: Sequence[Chunk], sampled: Sequence[int]
) -> None:
    """Corrects, in place, the chunks that were scheduled before the `earlier` batch was sampled.

    The worker calls this before it runs the chunks. The master does too, to know what was run.
    """
    rows = [0, *accumulate(chunk.samples for chunk in earlier)]
    for chunk in chunks:
        if (index := chunk.follows) is None:
            continue
        tokens = earlier[index].accepted(sampled[rows[index] : rows[index + 1]])
        if tokens[-1] == NOT_FINITE:  # The request is about to fail, so any token will do.
            continue
        rejected = earlier[index].samples - len(tokens)
        if rejected or tokens[-1] != chunk.tokens[0]:
            chunk.tokens, chunk.samples = [tokens[-1]], 1
            chunk.start -= rejected
            if unused := len(chunk.blocks) - blocks_for(chunk.end):
                for table in filter(None, (chunk.blocks, chunk.window_blocks)):
                    del table[-unused:]
        if params := chunk.steering:
            if params.seen:
                params.seen.extend(tokens)
            for token in tokens:
                params.count(token)
