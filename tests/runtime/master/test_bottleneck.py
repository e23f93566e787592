import asyncio
import random
from contextlib import asynccontextmanager
from itertools import groupby

import pytest

from cake_planner.schema.master_status import WorkerStatus
from cake_runtime.master.bottleneck import LINGER_SECONDS, BottleneckDetector
from tests.runtime.fakes import FakeRunner, expected_text
from tests.runtime.rig import hurry_verdicts, until
from tests.runtime.wire import Wire

THREE = {"a": "0-3", "b": "4-7", "c": "8-11"}


def watch(detector, seconds, busy, links=(0, 0, 0)):
    """The verdict at each quarter of a second."""
    stages = [
        WorkerStatus(name=name, host="", busy=share, link_busy=link)
        for name, share, link in zip("abc", busy, links, strict=False)
    ]
    names = []
    for _ in range(int(4 * seconds)):
        detector.observe(stages, 0.25)
        names.append(detector.bottleneck and (detector.bottleneck.stage, detector.bottleneck.part))
    return names


@pytest.mark.parametrize(
    ("busy", "links", "named"),
    [
        ((0.2, 0.55, 0.2), (0.01, 0.01, 0.01), ("b", "stage")),  # One stream
        ((0.6, 0.6, 1.0), (0.1, 0.1, 0.1), ("c", "stage")),  # Many
        ((0.1, 0.2, 0.1), (0.5, 0.05, 0.05), ("a", "link")),
        ((0.3,), (0.7,), ("a", "link")),
        ((0.3, 0.36, 0.3), (0.01, 0.01, 0.01), None),
        ((0.9, 1.0, 0.85), (0.95, 0.2, 0.2), None),
        ((0.95,), (0.02,), None),
        ((0, 0, 0), (0, 0, 0), None),
    ],
)
def test_only_a_part_that_stands_out_is_named(busy, links, named):
    detector = BottleneckDetector()
    assert watch(detector, 10, busy, links)[-1] == named
    if named:
        assert detector.bottleneck.share == max(*busy, *links)


def test_reports_that_are_out_of_step_name_nothing():
    detector = BottleneckDetector()
    for _ in range(3):
        names = watch(detector, 1, (1, 0)) + watch(detector, 9, (1, 1)) + watch(detector, 1, (0, 1))
        assert not any(names + watch(detector, 2 * LINGER_SECONDS, (0, 0)))


def test_a_short_request_is_judged_and_the_verdict_lingers_then_goes():
    detector = BottleneckDetector()
    watch(detector, 1, (0.1, 0.7))
    assert watch(detector, LINGER_SECONDS - 1, (0, 0))[16:] == [("b", "stage")] * 100
    assert watch(detector, 1, (0, 0))[-1] is None
    assert not any(watch(detector, 9, (0.3, 0.3)))


def test_bursts_do_not_make_it_flap():
    detector, names = BottleneckDetector(), []
    for _ in range(20):
        names += watch(detector, 2, (0.1, 0.7)) + watch(detector, 10, (0, 0))
    assert [bool(name) for name, _ in groupby(names)] == [False, True]


@pytest.mark.parametrize(("name", "called"), [("stage-1", "stage-1"), ("attic", "stage attic")])
def test_the_message_says_stage_once(name, called):
    detector = BottleneckDetector()
    stages = [WorkerStatus(name="a", host="", busy=0.1), WorkerStatus(name=name, host="", busy=0.9)]
    for _ in range(9):
        detector.observe(stages, 1)
    assert detector.bottleneck.message.startswith(f"{called} is the slowest;")


@pytest.mark.parametrize("busy", [(0.5, 0.7, 0.5), (0.8, 0.8, 0.1)], ids=["at the bar", "a tie"])
def test_noise_does_not_make_it_flap(busy):
    detector, noise, names = BottleneckDetector(), random.Random(1), []
    for _ in range(600):
        names += watch(detector, 1, [share * noise.uniform(0.85, 1.15) for share in busy])
    assert [bool(name) for name, _ in groupby(names)] == [False, True]


def test_the_verdict_follows_a_lasting_change():
    detector = BottleneckDetector()
    assert watch(detector, 100, (1, 0.3))[-1] == ("a", "stage")
    assert watch(detector, 10, (0.3, 1))[-1] == ("b", "stage")
    assert watch(detector, 15, (1, 1))[-1] is None


@asynccontextmanager
async def traffic(rig, streams):
    async def keep_asking(prompt):
        while True:
            assert await rig.text(prompt, 8) == expected_text(prompt, 8)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(keep_asking(f"stream {n}")) for n in range(streams)]
        yield
        for task in tasks:
            task.cancel()


async def named(rig, stage, part):
    """Waits for this verdict, and gives /status."""
    async with asyncio.timeout(60):
        while True:
            status = await (await rig.http.get("/status")).json()
            if {"stage": stage, "part": part}.items() <= (status["bottleneck"] or {}).items():
                return status
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("streams", [1, 6])
async def test_a_slowed_stage_is_named_until_the_route_breaks(rig, monkeypatch, streams):
    hurry_verdicts(monkeypatch)
    await rig.start_worker("b", FakeRunner("b", delay=0.06))
    await rig.serve(THREE, delay=0.005)
    assert rig.pipeline.status().bottleneck is None
    async with traffic(rig, streams):
        assert "stage b is the slowest" in (await named(rig, "b", "stage"))["bottleneck"]["message"]
    await rig.stop_worker("c")
    await until(lambda: not rig.pipeline.ready)
    assert rig.pipeline.status().bottleneck is None


@pytest.mark.parametrize(
    ("behind_proxy", "streams", "sender", "course"),
    [
        ("b", 6, "a", "from a to b"),
        ("a", 1, "c", "from c through the master to a"),
    ],
)
async def test_a_slowed_link_is_named(rig, monkeypatch, behind_proxy, streams, sender, course):
    hurry_verdicts(monkeypatch)
    await rig.start_worker(behind_proxy)
    async with Wire(rig.hosts[behind_proxy], pause=0.1) as slow:
        rig.hosts[behind_proxy] = slow.host
        await rig.serve(THREE, delay=0.005)
        async with traffic(rig, streams):
            assert course in (await named(rig, sender, "link"))["bottleneck"]["message"]
        await until(lambda: not any(stage.link_busy for stage in rig.pipeline.status().stages))
