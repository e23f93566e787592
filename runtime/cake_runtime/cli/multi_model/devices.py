"""Measures this machine's memory. A child process asks torch about GPUs, and then exits."""

import subprocess
import sys

import msgspec
import psutil

from cake_planner.errors import CakeError
from cake_planner.model.memory import usable_bytes
from cake_runtime.cli.local_workers import is_cpu
from cake_runtime.cli.multi_model.memory import Machine
from cake_runtime.link.messages import DeviceReport
from cake_runtime.worker.cgroup import memory_limit

_PROBE_SECONDS = 300


def measure_machine(device: str) -> Machine:
    memory = psutil.virtual_memory()
    total = int(min(memory.total, memory_limit()))
    available = min(usable_bytes("cpu", total), memory.available)
    host = DeviceReport("host", "cpu", "CPU", total, available)
    if is_cpu(device):
        return Machine([host], host)
    return Machine(_probe(device), host)


def _probe(device: str) -> list[DeviceReport]:
    command = sys.executable, "-P", "-m", __name__, device
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise CakeError("the GPUs do not answer; check them with nvidia-smi") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        raise CakeError(lines[-1] if lines else "reading the GPUs crashed; try `cake smoketest`")
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=list[DeviceReport])


def _print_reports(device: str) -> None:
    from cake_runtime.worker.device import choose_device, device_report, worker_devices

    try:
        reports = [device_report(choose_device(name)) for name in worker_devices(device)]
    except CakeError as error:
        sys.exit(str(error))
    print(msgspec.json.encode(reports).decode())


if __name__ == "__main__":
    _print_reports(sys.argv[1])
