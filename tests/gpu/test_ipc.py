"""CUDA IPC between two processes, each with a GPU of its own."""

import subprocess
import sys

import pytest
import torch

from cake_runtime.model.cuda.ipc_buffer import IpcBuffer
from cake_runtime.model.cuda.transfers import Transfers

SHAPE, OFFSET = (512, 4096), 256
READER = f"""
import torch
from cake_runtime.model.cuda.ipc_buffer import IpcBuffer
from cake_runtime.model.cuda.transfers import Transfers

device = torch.device("cuda", int(input()))
transfers, buffer = Transfers(device), IpcBuffer.open(device, bytes.fromhex(input()))
for line in sys.stdin:
    wanted = torch.randn({SHAPE}, generator=torch.Generator().manual_seed(int(line)))
    found = transfers.read(buffer, {OFFSET}, {SHAPE}, torch.float32)
    contexts = [n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)]
    print(found.cpu().equal(wanted), contexts, flush=True)
buffer.close()
"""


@pytest.mark.parametrize("reader", [0, 1], ids=["one GPU", "two GPUs"])
def test_another_process_reads_each_output_that_was_written(reader, device):
    if reader and not (torch.cuda.device_count() > 1 and torch.cuda.can_device_access_peer(1, 0)):
        pytest.skip("this needs two GPUs with peer access")
    transfers, buffer = Transfers(device), IpcBuffer.allocate(device, 16 << 20)
    command = [sys.executable, "-c", f"import sys; sys.path = {sys.path!r}{READER}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        print(reader, buffer.handle.hex(), sep="\n", file=it.stdin, flush=True)
        for seed in range(5):
            output = torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed)).to(device)
            torch.cuda._sleep(100_000_000)  # A write that did not wait would be read too early.
            transfers.write(buffer, OFFSET, output)
            print(seed, file=it.stdin, flush=True)
            assert it.stdout.readline().strip() == f"True [{reader}]"
    assert it.returncode == 0
