"""Replaces the loaded C library with the kernels built for Arm, which run under qemu-user.

Python itself is not emulated. So each call's structs and tensors are copied to memory that
emulator.c shares, with their pointers rewritten, and the tensors are copied back afterwards.
"""

import ctypes
import functools
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import torch

from cake_runtime.model.cpu.library import build_library

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
ADDRESS, BYTES = 1 << 44, 1 << 26


@contextmanager
def arm_library(target, processor, folder):
    program, file = folder / "emulator", folder / "memory"
    subprocess.run([COMPILER, Path(__file__).with_suffix(".c"), "-o", program], check=True)
    memory = torch.from_file(str(file), shared=True, size=BYTES, dtype=torch.uint8)
    command = [QEMU, "-cpu", processor, "-L", "/usr/aarch64-linux-gnu", program]
    command += [build_library(COMPILER, target), file, str(ADDRESS), str(BYTES)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        yield EmulatedLibrary(process, memory)


class EmulatedLibrary:
    def __init__(self, process, memory):
        self._process, self._memory = process, memory
        self._lock = threading.Lock()

    def __getattr__(self, function):
        return functools.partial(self._call_in_turn, function)

    def _call_in_turn(self, *call):
        with self._lock:  # Layers load on several threads, and the emulator has one pipe.
            return self._call(*call)

    def _call(self, function, argument=0):
        self._used, self._tensors = 0, []
        if not isinstance(argument, int):
            argument = self._place(argument._obj)
        print(function, argument, file=self._process.stdin, flush=True)
        result = self._process.stdout.readline()
        assert result, f"{function} ended the emulator with status {self._process.wait()}"
        for tensor, address in self._tensors:
            ctypes.memmove(tensor.data_ptr(), self._here(address), tensor.nbytes)
        return int(result)

    def _place(self, target):
        """Copies the target to shared memory, and returns the address that the emulator sees."""
        if isinstance(target, torch.Tensor):
            for placed, address in self._tensors:  # A latent cache's values are a view of its keys.
                if placed.data_ptr() == target.data_ptr() and placed.nbytes >= target.nbytes:
                    return address
            self._tensors.append((target, self._append(target.data_ptr(), target.nbytes)))
            return self._tensors[-1][1]
        structures = target if isinstance(target, list) else [target]
        copies = b"".join(map(self._relocated, structures))
        return self._append(copies, len(copies))

    def _relocated(self, structure):
        copy = type(structure).from_buffer_copy(structure)
        for name, target in structure.targets.items():
            setattr(copy, name, self._place(target))
        return bytes(copy)

    def _append(self, source, size):
        address = ADDRESS + self._used
        self._used += size + -size % 64
        assert self._used <= BYTES
        ctypes.memmove(self._here(address), source, size)
        return address

    def _here(self, address):
        return self._memory.data_ptr() + address - ADDRESS
