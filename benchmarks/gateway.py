"""What a gateway costs one stream, how many tokens it carries, and how it uses prefix caches."""

import asyncio
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import fmean, geometric_mean, median, stdev

import psutil

from benchmarks.conversations import Route, hit_percent
from benchmarks.models import MODEL, SMALL_MODEL, folder_of
from benchmarks.peers import PROMPT
from benchmarks.rows import Row
from benchmarks.server import BARE, Server, cake, free_address, wait_for
from benchmarks.speed import served
from benchmarks.stand_in_master import StandInMaster

PAIRS, PAIR_TOKENS = 100, 32
"""Many short replies, so that the machine's speed drifts little within a pair."""
LOAD_ROUNDS, LOAD_TOKENS = 7, 256
CONVERSATION_ROUNDS = 3


def gateway() -> Iterator[Row]:
    yield one_stream()
    for streams in 64, 256:
        yield from one_core(streams)
    yield from prefix_hits()


def one_stream(pairs: int = PAIRS) -> Row:
    address = free_address()
    with served(*BARE) as direct, running_gateway(address, [direct.origin]) as process:
        through, prompts = Server(address, folder_of(MODEL)), [direct.prompt(PROMPT)]

        def without_gateway() -> float:
            process.suspend()  # Its polls are part of its cost.
            try:
                return direct.reply_rate(prompts, 1 + PAIR_TOKENS)
            finally:
                process.resume()

        with_gateway = partial(through.reply_rate, prompts, 1 + PAIR_TOKENS)
        with_gateway()
        ours, theirs = in_pairs(with_gateway, without_gateway, pairs)
    low, high = ratio_interval(ours, theirs)
    measure = f"Gateway, one stream (95% interval of the ratio: {low:.3f} to {high:.3f})"
    return Row(measure, geometric_mean(ours), "no gateway", geometric_mean(theirs), at_least=0.97)


def one_core(streams: int, rounds: int = LOAD_ROUNDS) -> Iterator[Row]:
    """The gateway gets one core, and the master and the clients get the others."""
    own_core, *others = cores = sorted(os.sched_getaffinity(0))

    async def measure() -> list[tuple[float, float]]:
        address, clock, results = free_address(), asyncio.get_running_loop().time, []
        async with StandInMaster().serving() as master:
            with cake("gateway", "--api", address, "--backend", master.origin) as child:
                os.sched_setaffinity(child.pid, [own_core])
                await asyncio.to_thread(wait_for, f"http://{address}/ready", child)
                cpu_times = psutil.Process(child.pid).cpu_times
                for _ in range(1 + rounds):
                    began, used = clock(), sum(cpu_times()[:2])
                    tokens = await master.stream_through(f"http://{address}", streams, LOAD_TOKENS)
                    seconds, cpu_seconds = clock() - began, sum(cpu_times()[:2]) - used
                    results.append((tokens / seconds, tokens / cpu_seconds))
        return results[1:]

    os.sched_setaffinity(0, others or cores)
    try:
        results = asyncio.run(measure())
    finally:
        os.sched_setaffinity(0, cores)
    for name, rates in zip(["carried", "in its CPU time"], zip(*results, strict=True), strict=True):
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        title = f"Gateway on one core, {streams} streams, {name} ({spread})"
        yield Row(title, median(rates), "goal", 10_000, at_least=1)


def prefix_hits(rounds: int = CONVERSATION_ROUNDS) -> Iterator[Row]:
    with ExitStack() as stack:
        masters = [stack.enter_context(served(model=SMALL_MODEL)).origin for _ in range(2)]
        addresses = [free_address() for _ in range(3)]
        alone, *peers = (f"http://{address}" for address in addresses)
        stack.enter_context(running_gateway(addresses[0], masters))
        for address, peer in zip(addresses[1:], reversed(peers), strict=True):
            flags = "--peer", peer, "--peer-key", "the benchmark's key"
            stack.enter_context(running_gateway(address, masters, *flags))
        rotation = itertools.cycle(masters)
        routes: dict[str, Route] = {
            "one gateway": lambda conversation, turn: alone,
            "two gateways": lambda conversation, turn: peers[(conversation + turn) % 2],
            "round robin": lambda conversation, turn: next(rotation),
        }
        percents = {name: [] for name in routes}
        for number, name in itertools.product(range(rounds), routes):
            percents[name].append(asyncio.run(hit_percent(routes[name], f"{name} {number}")))
    round_robin = fmean(percents.pop("round robin"))
    for name, figures in percents.items():
        measure = f"Later turns that hit the prefix cache, {name}"
        spread = f"{min(figures):.0f} to {max(figures):.0f}"
        yield Row(f"{measure} ({spread})", fmean(figures), "goal", 90, "%", at_least=1)
        yield Row(measure, fmean(figures), "round robin", round_robin, "%")


@contextmanager
def running_gateway(address: str, masters: Sequence[str], *flags: str) -> Iterator[psutil.Process]:
    backends = (f"--backend={origin}" for origin in masters)
    with cake("gateway", "--api", address, *backends, *flags) as process:
        wait_for(f"http://{address}/ready", process)
        yield psutil.Process(process.pid)


def in_pairs(
    first: Callable[[], float], second: Callable[[], float], pairs: int
) -> tuple[list[float], list[float]]:
    """Each side goes first in every other pair, so that a steady drift favours neither."""
    results: tuple[list[float], list[float]] = [], []
    for pair in range(pairs):
        for side in (1, 0) if pair % 2 else (0, 1):
            results[side].append((first, second)[side]())
    return results


def ratio_interval(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float]:
    """The 95% confidence interval of the geometric mean of many pairs' ratios."""
    logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
    margin = 1.96 * stdev(logs) / math.sqrt(len(logs))
    return math.exp(fmean(logs) - margin), math.exp(fmean(logs) + margin)
