import threading
import time

import pytest

from cake_runtime.worker import watchdog
from cake_runtime.worker.watchdog import Watchdog


@pytest.fixture(autouse=True)
def short_ticks(monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.05)
    monkeypatch.setattr(watchdog, "GPU_TICKS", 12)


def hangs(on_gpu, work, seconds):
    hung = threading.Event()
    with Watchdog(on_gpu, lambda _: hung.set()).step():
        end = time.monotonic() + seconds
        while time.monotonic() < end and not hung.is_set():
            work()
    return hung.is_set()


def spin():
    sum(range(10_000))


def test_a_step_that_is_stuck_has_hung(monkeypatch):
    # The threads that other tests leave in this process may use CPU time.
    this_thread = time.pthread_getcpuclockid(threading.get_ident())
    monkeypatch.setattr(time, "process_time", lambda: time.clock_gettime(this_thread))
    assert hangs(False, lambda: time.sleep(0.5), 30)


def test_a_step_that_computes_may_take_its_time_but_not_on_a_gpu():
    assert not hangs(False, spin, 1.2)
    assert hangs(True, spin, 30)


def test_its_thread_ends_when_idle_and_returns_with_the_next_step():
    before, hung = set(threading.enumerate()), threading.Event()
    kept = Watchdog(True, lambda _: hung.set())
    with kept.step():
        (thread,) = set(threading.enumerate()) - before
    thread.join(30)
    assert not (thread.is_alive() or hung.is_set())
    with kept.step():
        assert hung.wait(30)
