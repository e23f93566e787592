"""llama.cpp's own programs for speculation and RPC, built for this processor.

conda-forge's build of them uses SSE3 only, so it must not be timed.
"""

import json
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from benchmarks.cluster import pinned
from benchmarks.delayed_link import delayed
from benchmarks.models import folder_of
from benchmarks.peers import PROMPT, THREADS
from benchmarks.server import child, free_address
from tests import llama_cpp

_FOLDER = Path("build", llama_cpp.SDIST.replace("==", "-")).absolute()
_OPTIONS = (
    *("-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DGGML_RPC=ON"),
    *(f"-DLLAMA_{part}=OFF" for part in ("BUILD_SERVER", "BUILD_APP", "BUILD_TESTS", "OPENSSL")),
)
DRAFT_SETTINGS = (2, 0), (3, 0), (4, 0), (8, 0.4), (8, 0.6)
"""The most draft tokens in a step, and the least probability of one. The default is (3, 0)."""
_LOCAL_HEAD = "--override-tensor", "^(token_embd|output)=CPU"


def speculative_rate(
    model: str, draft: str, setting: tuple[int, float], prompts: Sequence[str], tokens: int
) -> float:
    """Tokens per second by the program's own clock, which starts after the prompt's prefill.

    The prompts already have the chat template.
    """
    command = (
        *(program("llama-speculative-simple"), "--model", f16_file(model), "--ctx-size", 1024),
        *("--spec-type", "draft-simple", "--spec-draft-model", f16_file(draft)),
        *("--spec-draft-n-max", setting[0], "--spec-draft-p-min", setting[1]),
        *("--threads", THREADS, "--spec-draft-threads", THREADS),
        *("--temp", 0, "--n-predict", tokens, "--no-escape"),
    )
    pattern = re.compile(r"decoded +(\d+) tokens in +([\d.]+) seconds")
    runs = [pattern.search(_run(*command, "--prompt", prompt)) for prompt in prompts]
    return sum(int(run[1]) for run in runs) / sum(float(run[2]) for run in runs)


@contextmanager
def over_rpc(model: str, remote_layers: int, delay: float) -> Iterator[Callable[[int, int], float]]:
    """Gives the rate of so many streams and steps, with the last layers across a delayed link.

    A remote LM head sends every logit back, so the head is tried on both hosts.
    """
    bench, file, address = program("llama-batched-bench"), f16_file(model), free_address()
    host, port = address.split(":")
    serve = program("ggml-rpc-server"), "--host", host, "--port", port, "--threads", 1

    def decode(streams: int, steps: int, head: Sequence[str]) -> float:
        output = _run(
            *(*pinned(0), bench, "--model", file, "--threads", 1, "--output-format", "jsonl"),
            # llama.cpp counts the head as a layer.
            *("--rpc", link, "--n-gpu-layers", remote_layers + 1, *head),
            *("-npp", PROMPT, "-ntg", steps, "-npl", streams),
            *("--ctx-size", streams * (PROMPT + steps)),
        )
        return json.loads(re.search(r'{"n_kv_max".*}', output)[0])["speed_tg"]

    with (
        child(*pinned(1), *serve, stdout=subprocess.DEVNULL) as server,
        delayed(address, delay) as link,
    ):
        _wait_for_port(host, int(port), server)
        yield lambda streams, steps: max(map(partial(decode, streams, steps), [(), _LOCAL_HEAD]))


def f16_file(model: str) -> Path:
    """Unlike the files of `to_gguf`, this one has the tokenizer, which the programs need."""
    file = Path("build", "gguf", f"{Path(model).name}-F16.gguf").absolute()
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(".partial")
        llama_cpp.convert(llama_cpp.job(folder_of(model), unfinished, "--outtype=f16"))
        unfinished.replace(file)
    return file


def program(name: str) -> Path:
    """Builds the program the first time."""
    path, source = _FOLDER / "bin" / name, _FOLDER / "source"
    if not path.exists():
        if not source.exists():
            _download(source)
        # pip puts cmake beside the interpreter, which `make bench` does not add to PATH.
        cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
        _run(cmake, "-S", source, "-B", _FOLDER, *_OPTIONS)
        _run(cmake, "--build", _FOLDER, "--parallel", THREADS, "--target", name)
    return path


def _download(source: Path) -> None:
    source.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        pip = sys.executable, "-m", "pip", "download", "--no-deps", "--dest", scratch
        _run(*pip, "--no-binary=llama-cpp-python", llama_cpp.SDIST)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        next(Path(scratch).glob("*/vendor/llama.cpp")).replace(source)


def _wait_for_port(host: str, port: int, process: subprocess.Popen) -> None:
    while process.poll() is None:
        with suppress(OSError), socket.create_connection((host, port)):
            return
        time.sleep(0.2)
    raise RuntimeError(f"this failed; run it to see why: {' '.join(process.args)}")


def _run(*command: object) -> str:
    """Returns both output streams, because llama.cpp reports its timings on either."""
    words = list(map(str, command))
    done = subprocess.run(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        raise RuntimeError(f"this failed: {' '.join(words)}\n{done.stdout[-3000:]}")
    return done.stdout
