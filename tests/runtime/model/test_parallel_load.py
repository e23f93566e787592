import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cake_runtime.model.parallel_load import load_parts

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def two_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_two_cores_load_two_parts_at_once_and_later_threads_get_both_again():
    both, parts = threading.Barrier(2, timeout=60), {}

    def load(_):
        both.wait()
        return torch.get_num_threads(), torch.is_inference_mode_enabled()

    load_parts(load, "abcd", parts, lambda: None, CPU)
    assert parts == dict.fromkeys("abcd", (1, True))
    with ThreadPoolExecutor() as later:
        assert later.submit(torch.get_num_threads).result() == 2


def test_a_gpu_loads_on_the_thread_that_has_entered_it():
    parts = {}
    load_parts(lambda _: threading.get_ident(), "ab", parts, lambda: None, torch.device("cuda"))
    assert parts == dict.fromkeys("ab", threading.get_ident())


def test_a_cancelled_load_keeps_the_parts_that_it_had_begun():
    cancelled, parts, calls = threading.Event(), {}, iter(range(2))

    def before_each():
        if next(calls):
            cancelled.set()
            raise InterruptedError

    with pytest.raises(InterruptedError):
        load_parts(lambda _: cancelled.wait(60), "abcd", parts, before_each, CPU)
    assert parts == {"a": True}


@pytest.mark.parametrize("bad", ["a", "d"])
def test_the_error_of_any_part_is_raised(bad):
    with pytest.raises(ZeroDivisionError):
        load_parts(lambda name: 1 / (name != bad), "abcd", {}, lambda: None, CPU)
