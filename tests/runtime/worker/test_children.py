"""How a worker starts, watches and reaches its child processes, which only echo here."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import msgspec
import pytest

from cake_planner.errors import CakeError
from cake_runtime.link import connection
from cake_runtime.link.connection import DRAFT_PREFIX, MASTER_PATH, PEER_PATH, LinkLost, dial
from cake_runtime.link.messages import Loaded, RangeData, WorkerFailure, WorkerReport
from cake_runtime.serving import address_of, listen
from cake_runtime.worker.cards import child, children
from cake_runtime.worker.cards.child import ChildSpec
from cake_runtime.worker.cards.children import Children
from cake_runtime.worker.cards.siblings import IPC_PATH, Siblings
from cake_runtime.worker.link_server import WorkerServer
from tests.runtime.fakes import FakeRunner
from tests.runtime.rig import until
from tests.runtime.worker.test_cards import assign, next_of

DRAFT = DRAFT_PREFIX + MASTER_PATH
PING = Loaded((1, 1))


@pytest.fixture(autouse=True)
def order(monkeypatch, tmp_path):
    """The file that tells a child how to start."""
    script = Path(__file__).with_name("echo_child.py")
    monkeypatch.setattr(child, "COMMAND", (sys.executable, "-P", str(script)))
    monkeypatch.setenv("ECHO_CHILD", str(path := tmp_path / "order"))
    path.touch()
    return path


@asynccontextmanager
async def worker(cards=1, key="secret", runner=None):
    family = Children(ChildSpec(worker="w", cluster_key=key), [[f"gpu{n}"] for n in range(cards)])
    server = WorkerServer("w", runner or FakeRunner("0"), children=family, folder=family.folder)
    listener = listen("127.0.0.1:0", "test")
    family.start()
    with listener:
        async with family.running(), server.serving_links(listener):
            yield server, family, address_of(listener)


async def echoes(link):
    link.send(PING)
    assert await asyncio.wait_for(link.receive(), 60) == PING


async def is_lost(link):
    with pytest.raises(LinkLost):
        await asyncio.wait_for(link.receive(), 60)


async def test_frames_pass_in_order_and_the_last_one_survives_a_hang_up():
    sizes = [1, 3 << 20, 5, 70_000] * 5
    frames = [RangeData(n, 0, os.urandom(size), 0) for n, size in enumerate(sizes)]
    frames.append(WorkerFailure("Last", "it hangs up now"))
    async with worker(2) as (server, family, host), dial(f"{host}/1", PEER_PATH, None) as link:
        await until(server.busy)
        for frame in frames:
            link.send(frame)
        assert [await link.receive() for _ in frames] == frames
        await is_lost(link)
        await until(lambda: not server.busy())
        assert family.cards[0].status.traffic["received"] > sum(sizes)

        assert Path(family.folder).stat().st_mode & 0o777 == 0o700
        assert not family.draft.running
        async with aiohttp.ClientSession() as session:
            for path in IPC_PATH, f"/1{IPC_PATH}":
                assert (await session.post(f"http://{host}{path}")).status == 404
        process = family.cards[0]._process
        assert "secret" not in f"{process.args} {family.cards[0].spec}"
    assert process.poll() is not None and not Path(family.folder).exists()


async def test_a_card_that_freezes_is_a_lost_link_and_is_replaced(monkeypatch):
    monkeypatch.setattr(child, "POLL_SECONDS", 0.02)
    async with worker(2) as (_, family, host):
        async with dial(f"{host}/1", MASTER_PATH, None) as link:
            # A service manager may signal every process of a worker that is still draining.
            (first := family.cards[0]._process).terminate()
            await echoes(link)
            first.send_signal(signal.SIGSTOP)
            await is_lost(link)
        await until(lambda: not family.cards[0].running)
        async with dial(f"{host}/1", MASTER_PATH, None) as link:
            await echoes(link)
        assert first.returncode == -signal.SIGKILL


async def test_a_silent_card_is_a_lost_link_even_if_it_is_not_replaced(monkeypatch):
    monkeypatch.setattr(child, "POLL_SECONDS", 600)
    async with worker(2) as (_, family, host):
        quick = SimpleNamespace(HEARTBEAT_SECONDS=0.6)
        monkeypatch.setattr("cake_runtime.worker.cards.sockets.connection", quick)
        async with dial(f"{host}/1", MASTER_PATH, None) as link:
            await echoes(link)
            family.cards[0]._process.send_signal(signal.SIGSTOP)
            await is_lost(link)
        assert family.cards[0].running


async def test_a_card_that_cannot_restart_ends_the_worker(order, monkeypatch):
    monkeypatch.setattr(child, "_RESTART_SECONDS", 0.01)
    causes = []
    async with worker(2) as (_, family, host):
        monkeypatch.setattr(
            children, "exit_for_restart", lambda cause: causes.append((cause, folder.exists()))
        )
        folder = Path(family.folder)
        order.write_text("refuse")
        family.cards[0]._process.kill()
        await until(lambda: not family.cards[0].running)
        async with dial(f"{host}/1", MASTER_PATH, None):
            await until(lambda: causes)
    assert causes == [("w/1 cannot start on gpu1: there is no such GPU", False)]


def test_a_worker_that_fails_before_it_serves_leaves_no_folder():
    script = (
        "from cake_runtime.worker.cards.children import Children, ChildSpec\n"
        "print((family := Children(ChildSpec(worker='w'), [['a'], ['b']])).folder, end='')\n"
        "raise SystemExit(1)"
    )
    folder = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert folder and not Path(folder).exists()


def test_a_read_only_file_system_is_named_with_the_way_out(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/proc")
    with pytest.raises(CakeError, match="set TMPDIR"):
        Children(ChildSpec(worker="w"), [["a"], ["b"]])


async def test_a_draft_without_a_temporary_folder_fails_alone(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/proc")
    async with worker() as (_, _, host), dial(host, DRAFT, None) as link:
        assert "set TMPDIR" in (await asyncio.wait_for(link.receive(), 60)).message


async def test_a_start_up_error_is_raised_once_and_leaves_nothing(order, tmp_path, monkeypatch):
    order.write_text("refuse")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("too long for a socket" * 5)))
    family = Children(ChildSpec(worker="w"), [["a"], ["b"], ["c"]])
    family.start()
    with pytest.raises(CakeError, match=r"^w/[12] cannot start on [bc]: there is no such GPU$"):
        async with family.running():
            pass
    assert not any(card.running for card in family.cards) and not Path(family.folder).exists()


async def test_a_draft_needs_the_cluster_key():
    async with worker(key=None) as (_, family, host), dial(host, DRAFT, None) as link:
        assert "--cluster-key" in (await next_of(link, WorkerFailure)).message
        assert not family.draft.running and not family.folder


async def test_the_link_stays_up_while_a_draft_starts(order, monkeypatch):
    order.write_text("wait")
    async with worker() as (_, family, host), AsyncExitStack() as stack:
        with monkeypatch.context() as quick:
            quick.setattr(connection, "HEARTBEAT_SECONDS", 0.6)
            link = await stack.enter_async_context(dial(host, DRAFT, None))
            answer = asyncio.create_task(echoes(link))
            await asyncio.sleep(1.5)
        assert family.draft.running and not answer.done()
        order.write_text("")
        await answer


async def test_a_draft_that_keeps_failing_is_started_less_often(order, monkeypatch):
    monkeypatch.setattr(child, "_RESTART_SECONDS", 0.01)
    order.write_text("crash")
    async with worker() as (_, family, host):
        for delay in 0.01, 0.02:
            async with dial(host, DRAFT, None) as link:
                failure = await asyncio.wait_for(link.receive(), 60)
            assert failure.message == "the process of w/draft could not start (exit code 3)"
            assert family.draft._delay == delay


async def test_a_draft_outlasts_a_failover_and_then_ends(monkeypatch):
    monkeypatch.setattr(children, "UNUSED_DRAFT_SECONDS", 2)
    async with worker() as (_, family, host):
        processes = set()
        for _ in range(2):
            async with dial(host, DRAFT, None) as link:
                await echoes(link)
                processes.add(family.draft._process)
            await asyncio.sleep(0.3)
        folder = family.draft.socket.parent
        await until(lambda: not family.draft.running)
        assert [process.returncode for process in processes] == [0] and not folder.exists()


async def test_a_draft_counts_as_free_memory_and_gives_way_to_a_new_plan():
    runner = FakeRunner("0", available_bytes=1000)

    async def route(layers):
        async with dial(host, MASTER_PATH, None) as stage:
            report = await next_of(stage, WorkerReport)
            stage.send(assign(layers))
            await next_of(stage, Loaded)
        return report.device.available_bytes, family.draft.running

    async with worker(runner=runner) as (_, family, host):
        async with dial(host, DRAFT, None) as link:
            await echoes(link)
            runner._device = msgspec.structs.replace(runner._device, available_bytes=700)
            assert await route("0-5") == (1000, True)
        await until(lambda: not family.draft.links)
        assert await route("0-5") == (1000, True)
        assert await route("0-11") == (1000, False)


@pytest.mark.parametrize(
    ("host", "own_host", "card"),
    [
        ("Den:10128/1", "den:10128", "1"),
        ("den:10128", "den:10128", "0"),
        ("[0:0::1]:80/1", "[::1]", "1"),
        ("den:10129/1", "den:10128", None),
        ("den:10128/2", "den:10128", None),
        ("den:10128/../1", "den:10128", None),
        ("[den:x/1", "den:10128", None),
    ],
)
def test_a_sibling_is_known_by_the_address_that_the_master_dialled(host, own_host, card, tmp_path):
    for name in "01":
        (tmp_path / name).touch()
    assert Siblings(str(tmp_path), None, None).find(host, own_host) == (card and tmp_path / card)
