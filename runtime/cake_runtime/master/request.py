"""A request as the master tracks it, and a batch of requests' chunks. Pure."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from cake_planner.batching import MAX_BATCH_SAMPLES, blocks_for
from cake_runtime.batch import Chunk, ImageSpan, SamplingParams, resolve_placeholders
from cake_runtime.master.guesses import Guesses
from cake_runtime.master.image_spans import overlapping
from cake_runtime.master.logits_state import LogitsState
from cake_runtime.master.ngram_proposer import NgramProposer
from cake_runtime.master.sliding_window import WindowTable

FinishReason = Literal["stop", "length", "cancelled", "error"]

_STALE = -1
"""An allocation that no request has."""


@dataclass(eq=False, slots=True)
class Request:
    tokens: list[int]
    """The prompt, then the reply so far."""
    limit: int
    """The longest that `tokens` may become, prompt included."""
    sampling: SamplingParams | None = None
    end_tokens: Collection[int] = ()
    logits_state: LogitsState | None = None
    finish: FinishReason | None = None
    error: str = ""
    cached_tokens: int | None = None
    """How many of the prompt's tokens were found in the prefix cache."""
    block_table: list[int] = field(default_factory=list)
    state_slot: int = 0
    """The request's slot in the state of recurrent layers."""
    sent: int = 0
    """How many tokens are in the KV cache, or in a batch in flight."""
    allocation: int = 0
    """Rises whenever the request's blocks are freed, which marks its chunks in flight as stale."""
    block_hashes: list[bytes] = field(default_factory=list)
    cached_blocks: int = 0
    """How many of the request's blocks are in the prefix cache."""
    proposer: NgramProposer = field(default_factory=NgramProposer)
    arrival: int = 0
    """The order in which requests were added. `waiting` and `running` are sorted by it."""
    error_reason: str = "GenerationFailed"
    group: object = None
    """What the choices of one API request have in common. They count as one client."""
    computed: int = 0
    """How many tokens are in the KV cache, as of the last result."""
    window_table: WindowTable | None = None
    long_rope: bool = False
    guesses: Guesses = field(default_factory=Guesses)
    number: int = field(default_factory=count(1).__next__)
    """It tells the stages which chunks belong together."""
    adapter: int = 0
    """See `Chunk.adapter`."""
    images: Sequence[ImageSpan] = ()
    """Those of the prompt, in order. They keep their data, for a replay."""

    def has_input_of(self, other: "Request") -> bool:
        """Whether both would compute the same keys and values."""
        return (self.adapter, self.images, self.tokens) == (
            other.adapter,
            other.images,
            other.tokens,
        )

    @property
    def unsent(self) -> int:
        """Each guess in flight makes this one less, so it may be negative."""
        return len(self.tokens) - self.sent

    @property
    def is_prefilled(self) -> bool:
        """Whether the stages have computed all but its last token."""
        return self.computed + 1 >= len(self.tokens)

    @property
    def has_grammar(self) -> bool:
        return self.logits_state is not None and self.logits_state.has_grammar

    @property
    def awaits_mask(self) -> bool:
        return self.logits_state is not None and self.logits_state.awaits_mask

    @property
    def unscored(self) -> range | None:
        """The positions of the prompt whose log-probabilities are still wanted, if any."""
        return self.logits_state.unscored if self.logits_state else None


@dataclass(slots=True)
class ScheduledBatch:
    chunks: list[Chunk] = field(default_factory=list)
    owners: list[tuple[Request, int]] = field(default_factory=list)
    """Each chunk's request, and that request's `allocation` when the chunk was scheduled."""
    rows: int = 0
    samples: int = 0
    scored: int = 0
    speculative: bool = False
    """Whether each chunk begins with a guess that an earlier batch in flight will verify."""
    image_bytes: int = 0

    @property
    def is_decoding(self) -> bool:
        return self.rows == self.samples

    @property
    def has_placeholders(self) -> bool:
        return any(chunk.follows is not None for chunk in self.chunks)

    def live(self) -> Iterator[tuple[int, Request]]:
        """The index and the request of each chunk whose result is still wanted."""
        for index, (request, allocation) in enumerate(self.owners):
            if request.allocation == allocation:
                yield index, request

    def discard(self, request: Request) -> None:
        """Marks the request's chunk as stale."""
        for index, owner in self.live():
            if owner is request:
                self.owners[index] = request, _STALE

    @property
    def spare_logits(self) -> int:
        """How many more positions may be sampled or scored, within the last stage's memory."""
        return MAX_BATCH_SAMPLES - self.samples - self.scored

    def add(
        self, request: Request, tokens: list[int], samples: int, follows: int | None = None
    ) -> None:
        pending = request.guesses.tokens[: 1 - request.unsent] if self.speculative else []
        start, request.sent = request.sent, request.sent + len(tokens)
        blocks = request.block_table[: blocks_for(request.sent)]
        chunk = Chunk(
            tokens, start, blocks, samples, request.sampling, request.state_slot, follows=follows
        )
        chunk.long_rope, chunk.request = request.long_rope, request.number
        chunk.speculative, chunk.adapter = self.speculative, request.adapter
        if images := request.images:
            chunk.images = overlapping(images, start, request.sent) or ()
            chunk.rope_shift = sum(image.rope_shift for image in images if image.end <= start)
            self.image_bytes += sum(len(image.data) for image in chunk.images)
        if request.window_table:
            chunk.window_blocks = request.window_table.through(request.sent)
        if state := request.logits_state:
            chunk.steering = state.params(pending, chunk.drafts) if samples else None
            chunk.scoring = state.scoring(start, request.sent)
            self.scored += chunk.scored
        self.chunks.append(chunk)
        self.owners.append((request, request.allocation))
        self.rows += len(tokens)
        self.samples += samples

    def resolve_placeholders(self, earlier: "ScheduledBatch", sampled: Sequence[int]) -> None:
        """Resolves this batch's placeholders, as the worker has done."""
        resolve_placeholders(self.chunks, earlier.chunks, sampled)
        rows = samples = 0
        for chunk, (request, allocation) in zip(self.chunks, self.owners, strict=True):
            rows, samples = rows + len(chunk.tokens), samples + chunk.samples
            if request.allocation == allocation:
                request.sent = chunk.end
        self.rows, self.samples = rows, samples
