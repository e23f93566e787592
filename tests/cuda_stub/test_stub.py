"""The stub counts CUDA calls correctly, and each of its checks catches a planted fault."""

import contextlib
import ctypes
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

from tests.cuda_stub import stub

pytestmark = pytest.mark.quick

CARD, OTHER_CARD = stub.CARDS["sm_90"], stub.CARDS["sm_86"]
SEGMENT = 32 << 20
"""A tensor of this many bytes gets its own CUDA allocation."""
WAITS = (
    torch.cuda.synchronize,
    lambda: torch.cuda.current_stream().synchronize(),
    lambda: torch.cuda.current_stream().record_event().synchronize(),
)


@triton.jit
def _touch(target):
    tl.store(target, 1)


@triton.jit
def _square(matrix, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    places = tl.arange(0, SIZE)[:, None] * DEPTH + tl.arange(0, DEPTH)
    rows = tl.load(matrix + places)
    product = tl.dot(rows, tl.trans(rows))
    tl.store(matrix + tl.arange(0, SIZE), tl.sum(product, 1).to(tl.float16))


def touch(target, grid=(1,), **options):
    return _touch[grid](target, **options)


def tensor(size=16, device=CARD):
    return torch.empty(size, dtype=torch.uint8, device=device)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph


@contextlib.contextmanager
def refused(fault):
    with pytest.raises((RuntimeError, ValueError)):
        yield
    ctypes.CDLL(None).cudaGetLastError()  # Otherwise torch would blame its next launch.
    assert stub.take_faults() == [fault]


@pytest.fixture
def target():
    """A tensor, with `touch` compiled for it."""
    made = tensor()
    touch(made)
    return made


def test_the_stub_counts_kernels_inside_and_outside_a_graph(target):
    matrix = torch.empty(64, 64, device=CARD)

    def work():
        touch(target, launch_pdl=True)
        (matrix @ matrix).relu()

    work()
    graph = captured(work)
    stub.take_counts()
    work()
    assert stub.take_counts().kernels == 3
    graph.replay()
    graph.replay()
    counts = stub.take_counts()
    assert (counts.replays, counts.replayed_kernels, counts.syncs) == (2, 6, 0)


@pytest.mark.parametrize(
    "wait",
    [
        *WAITS,
        lambda: tensor()[0].item(),
        lambda: tensor().tolist(),
        lambda: tensor().nonzero(),
        lambda: torch.tensor([1], device=CARD),
    ],
)
def test_every_way_to_wait_is_one_sync(wait):
    stub.take_counts()
    wait()
    assert stub.take_counts().syncs == 1


@pytest.mark.parametrize("wait", WAITS)
def test_a_sync_in_a_capture(target, wait):
    with refused("a sync in a capture"):
        captured(lambda: (touch(target), wait()))


def test_a_first_launch_in_a_capture(target):
    with refused("a kernel's load in a capture"):
        captured(lambda: (touch(target), touch(target, num_warps=1)))


def test_work_that_a_capture_would_miss(target):
    def work():
        touch(target)
        with torch.cuda.stream(torch.cuda.default_stream()):
            touch(target)

    with refused("work beside a capture"):
        captured(work)


def test_triton_compiles_for_each_gpu_and_its_shared_memory():
    def square(card):
        with torch.cuda.device(stub.CARDS[card]):
            return _square[1,](torch.empty(1, dtype=torch.float16, device="cuda"), 64, 1024)

    assert ".target sm_90" in square("sm_90").asm["ptx"]
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        square("sm_86")


def test_a_launch_with_too_much_shared_memory(target, monkeypatch):
    kernel = touch(target)
    monkeypatch.setattr(kernel, "packed_metadata", (*kernel.packed_metadata[:2], 228 << 10))
    with refused("too much shared memory"):
        touch(target)


def test_a_grid_out_of_range(target):
    with refused("a grid or a block out of range"):
        touch(target, grid=(1, 65536))


def test_a_pointer_to_the_host(target):
    with refused("a pointer to no allocation"):
        touch(tensor(device="cpu"))


def test_a_pointer_to_another_gpu(target):
    with refused("another card's pointer"):
        touch(tensor(device=OTHER_CARD))


def test_a_stream_or_kernel_of_another_gpu(target):
    kernel, elsewhere = touch(target), torch.cuda.Stream(OTHER_CARD)
    with refused("another card's stream"):
        kernel[1, 1, 1](target, stream=elsewhere.cuda_stream)
    with refused("another card's kernel"), torch.cuda.device(OTHER_CARD):
        kernel[1, 1, 1](target)


def test_a_replay_of_freed_memory(target):
    torch.cuda.empty_cache()
    held = [tensor(SEGMENT)]
    graph = captured(lambda: touch(held[0]))
    graph.replay()
    assert not stub.graphs_use_freed_tensors(CARD)
    held.clear()
    assert stub.graphs_use_freed_tensors(CARD)
    torch.cuda.empty_cache()
    with refused("a replay of freed memory"):
        graph.replay()
    graph.reset()


def test_the_peak_leaves_out_what_torch_only_caches():
    torch.cuda.empty_cache()
    before = stub.used_memory(CARD)
    stub.limit_memory(CARD, before + 2 * SEGMENT)
    for size in SEGMENT, 2 * SEGMENT:
        tensor(size)
    assert stub.take_peak(CARD) == before + 2 * SEGMENT
    tensor(3 * SEGMENT)
    assert stub.take_peak(CARD) == before + 3 * SEGMENT


def test_a_call_that_the_stub_lacks():
    matrix = torch.empty(8, 8, dtype=torch.float64, device=CARD)
    with refused("a call that the stub lacks: cublasDgemm_v2"):
        matrix @ matrix


def test_a_context_on_the_idle_gpu():
    """Runs in a separate process, because a context cannot be destroyed."""
    script = """if True:
        import ctypes
        cuda = ctypes.CDLL(None)
        cuda.stub_has_context.restype = ctypes.c_bool
        print(cuda.stub_has_context(0))
        cuda.cudaDeviceSynchronize()
        print(cuda.stub_has_context(0))
    """
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"True"]
