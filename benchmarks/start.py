"""The time from launching `cake serve` to the first token, against an earlier commit.

python -m benchmarks.start COMMIT...    compares with other commits than the release
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rows import HEADER, Row

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
RELEASE = "323fdb0"
ROUNDS = 5

_ROOT = Path(__file__).parent.parent
_PACKAGES = "operator", "planner", "runtime", "telemetry"
_POLL_SECONDS = 0.02
_IDLE_SECONDS = 5
"""In this time a virtual machine returns freed memory to its host, as it does while idle."""
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "stream": True, "temperature": 0}


@dataclass(frozen=True)
class Start:
    first_output: float
    first_token: float


def start(commits: tuple[str, ...] = (RELEASE,)) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        trees = [_ROOT, *(_export(commit, Path(scratch, commit)) for commit in commits)]
        # The first round fills the caches: weights, kernels and bytecode.
        _, *rounds = [[_time_start(tree) for tree in trees] for _ in range(1 + ROUNDS)]
    ours, *others = (
        Start(min(s.first_output for s in starts), min(s.first_token for s in starts))
        for starts in zip(*rounds, strict=True)
    )
    for commit, theirs in zip(commits, others, strict=True):
        peer = "release 0.1.0" if commit == RELEASE else commit
        token, output = "A second start, first token", "A second start, first output"
        yield Row(token, ours.first_token, peer, theirs.first_token, "s", at_most=0.5, digits=2)
        yield Row(output, ours.first_output, peer, theirs.first_output, "s", digits=2)


def _export(commit: str, folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, *_PACKAGES], cwd=_ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def _environment(tree: Path) -> dict[str, str]:
    """The caches hold only what a first start leaves, and an installed package has bytecode."""
    caches = _ROOT / "build" / "start"
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(str(tree / package) for package in _PACKAGES),
        "CAKE_CACHE": str(caches / "cake"),
        "HF_HUB_CACHE": str(caches / "hub"),
    }


def _time_start(tree: Path) -> Start:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    command = [sys.executable, "-Pm", "cake_runtime", "serve", MODEL, "--api", address]
    time.sleep(_IDLE_SECONDS)
    lines: list[tuple[float, bytes]] = []
    launched = time.perf_counter()
    with subprocess.Popen(
        command, env=_environment(tree), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        stamped = ((time.perf_counter(), line) for line in process.stdout)
        reader = threading.Thread(target=lines.extend, args=[stamped])
        reader.start()
        try:
            while process.poll() is None and not (first_token := _first_token(address)):
                time.sleep(_POLL_SECONDS)
            failed = process.poll() is not None
        finally:
            process.terminate()
            reader.join()
    if failed:
        raise RuntimeError(b"".join(line for _, line in lines).decode())
    return Start(lines[0][0] - launched, first_token - launched)


def _first_token(address: str) -> float | None:
    """When a chat's first token arrives, or None if the server is not ready yet."""
    url, headers = f"http://{address}/v1/chat/completions", {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(_CHAT).encode(), headers)
    try:
        urllib.request.urlopen(f"http://{address}/ready").close()
    except OSError:
        return None
    with urllib.request.urlopen(request) as reply:
        for line in reply:
            event = json.loads(line.removeprefix(b"data: ")) if line.startswith(b"data: {") else {}
            if any(choice["delta"].get("content") for choice in event.get("choices", ())):
                return time.perf_counter()
    raise RuntimeError("the reply has no text")


if __name__ == "__main__":
    print(HEADER, *start(tuple(sys.argv[1:]) or (RELEASE,)), sep="\n")
