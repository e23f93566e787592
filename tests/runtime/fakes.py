"""A fake model that needs no tensors, for tests of everything around the kernels.

It keeps a real paged cache of the tokens that it is given, and each next token depends on the
whole history that it finds there. So a wrong block table, a lost chunk or a stale block shows as
wrong text.
"""

import time
import zlib
from array import array

from cake_planner.batching import BLOCK_TOKENS
from cake_planner.model.memory import GIB
from cake_planner.model.shape import LayerShape, ModelShape
from cake_runtime.api.errors import ApiError
from cake_runtime.api.text.dialects import Dialect
from cake_runtime.api.text.templates.template_traits import TemplateTraits
from cake_runtime.api.text.tokenizer import GenerationConfig
from cake_runtime.batch import StepResult, TokenLogprobs, allows, may_bar
from cake_runtime.link.messages import Activations, DeviceReport, Forward, decode, encode
from cake_runtime.worker.previous_step import PreviousStep
from cake_runtime.worker.stage_runner import StageRunner

SHAPE = ModelShape(
    family="llama",
    dtype="bfloat16",
    layer_count=12,
    hidden_size=1,
    intermediate_size=1,
    vocab_size=128,
    max_context=4096,
    heads=1,
    kv_heads=1,
    head_dim=1,
    tied=False,
    layer=LayerShape(1 << 20, 1, 1),
)


def next_token(history):
    """One of three letters, so that drafts are often offered, and sometimes right."""
    return ord("a") + zlib.crc32(array("i", history)) % 3


def first_allowed(token, mask, barred=()):
    """What the fake model samples in place of `token`: the next one that it may."""
    order = ((token + step) % SHAPE.vocab_size for step in range(SHAPE.vocab_size))
    return next((t for t in order if t not in barred and (not mask or allows(mask, t))), token)


def expected_reply(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def expected_score(history, token, alternatives=0):
    """The made-up log-probabilities of `token` after `history`, where `next_token` is likeliest."""
    likeliest, top = next_token(history), -(1 + zlib.crc32(array("i", history)) % 1000) / 1024

    def logprob(token):
        return top - (token - likeliest) % SHAPE.vocab_size

    ranked = range(likeliest, likeliest + alternatives)
    return TokenLogprobs(logprob(token), [(other, logprob(other)) for other in ranked])


def expected_scores(tokens, alternatives=0):
    """The scores of each token but the first."""
    return [expected_score(tokens[:n], tokens[n], alternatives) for n in range(1, len(tokens))]


class PagedHistory:
    def __init__(self, blocks, window=0, short_context=0):
        self.cache = [[-1] * BLOCK_TOKENS for _ in range(blocks)]
        self._window, self._short_context = window, short_context
        self._window_cache, self._long_rope = {}, {}

    def run(self, chunks):
        """A token for every sample row."""
        for chunk in chunks:
            for position, token in enumerate(chunk.tokens, chunk.start):
                self.cache[chunk.blocks[position // BLOCK_TOKENS]][position % BLOCK_TOKENS] = token
                self._long_rope[slot_of(chunk, chunk.blocks, position)] = chunk.long_rope
        digests = [self._write_window(chunk) if self._window else {} for chunk in chunks]
        tokens = []
        for chunk, window in zip(chunks, digests, strict=True):
            history = self._history(chunk)
            ends = range(chunk.end - chunk.samples + 1, chunk.end + 1)
            is_sound = window.items() <= self._window_cache.items() and self._has_one_rope(chunk)
            tokens += [next_token(history[:end]) if is_sound else ord("!") for end in ends]
        return tokens

    def result(self, chunks, tokens):
        """Adds what the chunks ask of the sampler to the tokens that `run` has just given."""
        result, rows = StepResult(list(tokens)), iter(range(len(tokens)))
        for index, chunk in enumerate(chunks):
            params, scoring = chunk.steering, chunk.scoring
            history = self._history(chunk) if params or scoring else []
            first = chunk.end - chunk.samples + 1
            for end, row in zip(range(first, chunk.end + 1), rows, strict=False):
                if params:
                    mask = params.row_mask(end - first)
                    is_early = end < params.min_length and may_bar(mask, params.end_tokens)
                    barred = params.end_tokens if is_early else ()
                    result.tokens[row] = first_allowed(result.tokens[row], mask, barred)
                if params and (top := params.top_logprobs) is not None:
                    result.logprobs[row] = expected_score(history[:end], result.tokens[row], top)
            if scoring:
                result.prompt_logprobs[index] = [
                    expected_score(history[:end], target, scoring.top_logprobs)
                    for end, target in enumerate(scoring.targets, first - chunk.scored)
                ]
        return result

    def _history(self, chunk):
        return [token for block in chunk.blocks for token in self.cache[block]]

    def _write_window(self, chunk):
        """Returns what each slot in the window should hold: a digest of its whole prefix."""
        history, oldest = self._history(chunk), max(chunk.start + 1 - self._window, 0)
        digest, digests = zlib.crc32(array("i", [chunk.long_rope, *history[:oldest]])), {}
        for position in range(oldest, chunk.end):
            slot = slot_of(chunk, chunk.window_blocks, position)
            digests[slot] = digest = zlib.crc32(array("i", [history[position]]), digest)
            if position >= chunk.start:
                self._window_cache[slot] = digest
        return digests

    def _has_one_rope(self, chunk):
        if not self._short_context:
            return True
        slots = (slot_of(chunk, chunk.blocks, p) for p in range(0, chunk.end, BLOCK_TOKENS))
        return {self._long_rope.get(slot) for slot in slots} == {chunk.end > self._short_context}


def slot_of(chunk, table, position):
    index = position // BLOCK_TOKENS - len(chunk.blocks) + len(table)
    assert index >= 0
    return table[index], position % BLOCK_TOKENS


class Receiver:
    """A worker's side of the link: it gets copies of the chunks, and resolves their
    placeholders."""

    def __init__(self, compute):
        self._compute, self._last, self._number = compute, PreviousStep(), 0

    def run(self, chunks, fails=False):
        self._number += 1
        frame = decode(encode(Forward((0, 0), self._number, 0, chunks)))
        self._last.begin(frame)
        if fails:
            return None
        result = self._compute(frame.chunks)
        self._last.end(result.tokens)
        return result


class FakeRunner(StageRunner):
    """Each segment computes the tokens itself. If two segments disagree, the reply gets a "!"."""

    shape = SHAPE

    def __init__(self, device, delay=0.0, **report):
        self.delay = delay
        self.assignments = []
        self.faults = []
        self._device = DeviceReport(
            **{"id": device, "kind": "gpu", "product": "Fake", "memory_bytes": 8 * GIB}
            | {"available_bytes": 7 * GIB}
            | report
        )

    def describe(self):
        return self._device

    def load(self, assign, progress):
        progress(0.5, "loading weights")
        self.assignments.append(assign)
        self._segments = {hop.layers: PagedHistory(assign.blocks) for hop in assign.hops}

    def upload(self, batch):
        return batch.hidden

    def download(self, hidden):
        return hidden

    def execute(self, layers, batch, hidden):
        if self.faults:
            raise self.faults.pop()
        time.sleep(self.delay)
        tokens = self._segments[layers].run(batch.chunks)
        if hidden:
            earlier = array("f", hidden.data)
            tokens = [t if t == e else ord("!") for t, e in zip(tokens, earlier, strict=False)]
        if layers.last == SHAPE.layer_count - 1:
            return self._segments[layers].result(batch.chunks, tokens)
        rows = sum(len(chunk.tokens) for chunk in batch.chunks)
        padded = array("f", tokens + [0] * (rows - len(tokens)))
        return Activations("float32", (rows, 1), bytearray(padded))


class FakeTokenizer:
    """A token is an ASCII character, and a prompt is its messages' text."""

    defaults = GenerationConfig()
    end_tokens = frozenset()
    dialect = Dialect()
    vocab_size = SHAPE.vocab_size
    chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    traits = TemplateTraits()
    digest = "ASCII"
    can_infill = False
    """If a test sets it, an infill prompt is the suffix, "|" and the prefix."""
    infill_end_tokens = frozenset()

    def encode(self, text, add_special_tokens=True):
        return list(text.encode())

    def decode(self, tokens, skip_special_tokens=True):
        return bytes(tokens).decode()

    def infill_prompt(self, prefix, suffix, context):
        if not self.can_infill:
            raise ApiError(
                "this model cannot fill in the middle", "suffix", "unsupported_parameter"
            )
        return self.encode(f"{suffix}|{prefix}")

    def escape(self, value):
        return value

    def raw_prompt(self, prompt, context):
        return list(prompt.encode() if isinstance(prompt, str) else prompt)

    def prompt(self, messages, context, tools=(), variables=None, **options):
        return list("".join(message["content"] for message in messages).encode())


def expected_text(prompt, count):
    return bytes(expected_reply(prompt.encode(), count)).decode()
