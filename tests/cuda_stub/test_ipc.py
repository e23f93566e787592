"""The driver's IPC calls, as cuda.h declares them, and the contexts that a card's process has."""

import subprocess
import sys

import msgspec
import pytest
import torch

from cake_runtime.link.messages import Activations, Forward
from cake_runtime.model.cuda.transfers import Transfers
from cake_runtime.worker import ipc
from cake_runtime.worker.ipc import CudaIpc, IpcUnusable
from tests.cuda_stub import stub

pytestmark = pytest.mark.quick

EPOCH = 1, 1
RECEIVER = """
import sys, threading, msgspec, torch
from cake_runtime.link.messages import Activations, Forward
from cake_runtime.worker import ipc
from cake_runtime.worker.runner import ModelRunner
from tests.cuda_stub import stub

ipc._probe = lambda _: torch.zeros(16, dtype=torch.uint8)
offer = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=ipc.IpcOffer)
runner = ModelRunner(None, None, "cuda:2")
hidden = Activations("float16", (3, 64), bytearray(), offer.secret + bytes(8))
batch = Forward(offer.epoch, 7, offer.layer, [], hidden)
for call, argument in (runner.ipc.accept, offer), (runner.upload, batch):
    thread = threading.Thread(target=call, args=[argument])  # It starts on GPU 0.
    thread.start()
    thread.join()
print([n for n in range(4) if stub.has_context(torch.device("cuda", n))], stub.take_faults())
"""


def ends():
    return [CudaIpc(card, Transfers(card)) for card in map(stub.CARDS.get, ("sm_90", "sm_86"))]


def test_the_check_notices_that_the_stub_copies_nothing(tmp_path):
    sender, receiver = ends()
    with pytest.raises(IpcUnusable, match="came out wrong"):
        receiver.accept(sender.offer(EPOCH, 1, str(tmp_path)))


def test_a_hop_is_one_copy_and_one_sync_on_each_side(tmp_path, monkeypatch):
    monkeypatch.setattr(ipc, "_probe", lambda _: torch.zeros(16, dtype=torch.uint8))
    sender, receiver = ends()
    receiver.accept(offer := sender.offer(EPOCH, 1, str(tmp_path)))
    sender.use(offer)
    output = torch.empty(2048, 4096, dtype=torch.float16, device=stub.CARDS["sm_90"])
    for number in range(3):
        stub.take_counts()
        handle = sender.download(Forward(EPOCH, number, 0, []), 1, output)
        hidden = Activations("float16", (2048, 4096), bytearray(), handle)
        assert receiver.upload(Forward(EPOCH, number, 1, [], hidden)).device == stub.CARDS["sm_86"]
        counts = stub.take_counts()
        assert (counts.kernels, counts.syncs) == (2, 2)


def test_a_receiver_has_a_context_on_its_own_gpu_alone(tmp_path):
    sender, _ = ends()
    offer = msgspec.msgpack.encode(sender.offer(EPOCH, 1, str(tmp_path)))
    command = [sys.executable, "-c", f"import sys; sys.path = {sys.path!r}{RECEIVER}"]
    assert subprocess.check_output(command, input=offer, timeout=300).strip() == b"[2] []"
    assert sender._offered.read.value == 7
