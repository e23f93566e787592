"""The suites for draft models, for drafts with tools, and for a split over a slow link."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from transformers import AutoTokenizer

from benchmarks import llama_tools
from benchmarks.cluster import even_split, master_of, on_two_hosts
from benchmarks.models import LARGE_MODEL, MODEL, SMALL_MODEL, folder_of
from benchmarks.peers import STEPS
from benchmarks.replay import Recording, ReplayStandIn, acceptance, recorded
from benchmarks.rows import ROUNDS, Row, best_of
from benchmarks.server import BARE, Server, Stream, concurrent_rate, serial_rate
from benchmarks.speed import served
from benchmarks.stand_ins import stand_in_topology
from benchmarks.tool_edits import EDITS, Edit
from cake_planner.model.checkpoint import read_folder
from cake_planner.model.shape import model_shape

PROMPTS = [
    "Write a short story about a girl who repairs clocks.",
    "Explain how a vaccine trains the immune system.",
    "Write an email to a landlord about a broken heater.",
    "Write a Python function that merges two sorted lists.",
    "Write a JavaScript class for a queue with a fixed capacity.",
    "Write a C function that reverses a linked list.",
]
LINK_SECONDS, STAGE_SECONDS, DRAFT_SECONDS = 0.005, 0.020, 0.012
EDITING_TOKENS = 192


def draft(tokens: int = STEPS, rounds: int = ROUNDS) -> Iterator[Row]:
    theirs = partial(llama_tools.speculative_rate, LARGE_MODEL, SMALL_MODEL, prompts=_templated())
    setting = max(llama_tools.DRAFT_SETTINGS, key=partial(theirs, tokens=tokens))
    with _large(*_draft_flags()) as on, _large() as off:
        ask = partial(Server.ask_serially, prompts=PROMPTS, max_tokens=tokens)
        peer = partial(theirs, setting, tokens=tokens)
        ours, plain, llama = best_of(*same_text([on, off], ask, serial_rate), peer, rounds=rounds)
    measure = "1.7B with the 135M as its draft"
    yield Row(measure, ours, "no speculation", plain, at_least=1.5)
    name = "llama.cpp F16 with the same draft (n-max {}, p-min {})".format(*setting)
    yield Row(measure, ours, name, llama, at_least=1)


def draft_stages(tokens: int = STEPS, rounds: int = ROUNDS) -> Iterator[Row]:
    flags = *BARE, *_draft_flags()
    ask = partial(Server.ask_serially, prompts=PROMPTS, max_tokens=tokens)
    for host, place in (1, "last"), (0, "first"):
        cluster = partial(on_two_hosts, folder_of(LARGE_MODEL), *flags, draft_host=host)
        with cluster() as on, cluster("--no-pipelined-speculation") as off:
            ours, plain = best_of(*same_text([on, off], ask, serial_rate), rounds=rounds)
        measure = f"1.7B on two stages of one core, the draft on the {place}"
        yield Row(measure, ours, "not pipelined", plain, at_least=1.15)


def draft_pipeline(tokens: int = STEPS) -> Iterator[Row]:
    """Runs one round, because the stand-ins' times are fixed."""
    recordings = recorded(LARGE_MODEL, SMALL_MODEL, _templated(), tokens)
    tokenizer = AutoTokenizer.from_pretrained(folder_of(LARGE_MODEL))
    texts = [tokenizer.decode(each.reply, skip_special_tokens=True) for each in recordings]
    with _replaying(recordings, True) as on, _replaying(recordings, False) as off:
        ask = partial(Server.ask_serially, prompts=PROMPTS, max_tokens=tokens)
        ours, plain = best_of(*same_text([on, off], ask, serial_rate, texts), rounds=1)
    measure = f"Four stages of 20 ms, links of 5 ms, {acceptance(recordings):.0%} of guesses right"
    yield Row(measure, ours, "no speculation", plain, at_least=2.6)


def draft_load(tokens: int = STEPS, rounds: int = ROUNDS) -> Iterator[Row]:
    with _large(*_draft_flags()) as on, _large() as off:
        ask = partial(Server.ask_concurrently, streams=16, steps=tokens)
        ours, plain = best_of(*same_text([on, off], ask, concurrent_rate), rounds=rounds)
    yield Row("1.7B with its draft, 16 streams", ours, "without", plain, at_least=0.97)


def tools(tokens: int = EDITING_TOKENS, rounds: int = ROUNDS) -> Iterator[Row]:
    def edit(server: Server, strict: bool) -> list[Stream]:
        replies = [server.ask_counted("", tokens, **each.request(strict)) for each in EDITS]
        made.append(all(map(Edit.is_made_in, EDITS, (reply.text for reply in replies))))
        return replies

    made: list[bool] = []
    with served("--no-prefix-cache") as on, served(*BARE) as off:
        for name, strict in ("with tools", False), ("in a strict call", True):
            sides = same_text([on, off], partial(edit, strict=strict), serial_rate)
            ours, plain = best_of(*sides, rounds=rounds)
            # On another processor a near tie may fall differently, and the model may stray.
            measure = f"Speculation, editing {name}{'' if made[-1] else ' (the edit is WRONG)'}"
            yield Row(measure, ours, "without", plain, at_least=2)


def slow_link(tokens: int = STEPS, rounds: int = ROUNDS) -> Iterator[Row]:
    remote = even_split(model_shape(read_folder(folder_of(MODEL))), 2)[1]
    with (
        llama_tools.over_rpc(MODEL, len(remote.indices), LINK_SECONDS) as peer,
        on_two_hosts(folder_of(MODEL), *BARE, link_delay=LINK_SECONDS) as server,
    ):
        for name, streams in ("one stream", 1), ("16 streams", 16):
            ask = partial(Server.ask_concurrently, streams=streams, steps=tokens)
            sides = *same_text([server], ask, concurrent_rate), partial(peer, streams, tokens)
            ours, theirs = best_of(*sides, rounds=rounds)
            measure = f"Two stages over a link of 5 ms, {name}"
            yield Row(measure, ours, "llama.cpp F16 over RPC", theirs, at_least=1)


def same_text(
    servers: Sequence[Server],
    ask: Callable[[Server], list[Stream]],
    rate: Callable[[list[Stream]], float],
    texts: Sequence[str] = (),
) -> list[Callable[[], float]]:
    """A contender for each server. Every run must give `texts`, or else those of the first run."""
    expected = list(texts)

    def measure(server: Server) -> float:
        replies = ask(server)
        expected[:] = expected or [reply.text for reply in replies]
        for reply, text in zip(replies, expected, strict=True):
            if reply.text != text:
                raise RuntimeError(f"a reply should be {text!r}, but is {reply.text!r}")
        return rate(replies)

    return [partial(measure, server) for server in servers]


def _large(*flags: object) -> AbstractContextManager[Server]:
    return served(*BARE, *flags, model=LARGE_MODEL)


def _draft_flags() -> tuple[object, ...]:
    return "--draft", folder_of(SMALL_MODEL)


def _templated() -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(folder_of(LARGE_MODEL))
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)


@contextmanager
def _replaying(recordings: Sequence[Recording], has_draft: bool) -> Iterator[Server]:
    folder = folder_of(LARGE_MODEL)
    large, small = (model_shape(read_folder(each)) for each in (folder, folder_of(SMALL_MODEL)))
    stages = [ReplayStandIn(large, STAGE_SECONDS, recordings, is_draft=False) for _ in range(4)]
    drafter = ReplayStandIn(small, DRAFT_SECONDS, recordings, is_draft=True) if has_draft else None
    flags = *BARE, *(_draft_flags() if has_draft else ())
    with (
        stand_in_topology(stages, drafter, LINK_SECONDS) as topology,
        Server.running(folder, *master_of(folder, topology), *flags) as server,
    ):
        yield server
