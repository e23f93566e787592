"""Serves smollm.yaml on local worker processes, and prints a streamed reply."""

import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import openai

QUESTION = "In three sentences: why is the sky blue?"


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def ask_when_ready(client: openai.OpenAI, server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        try:
            urllib.request.urlopen(str(client.base_url.join("/ready"))).close()
        except OSError:  # Still loading.
            time.sleep(0.5)
            continue
        stream = client.chat.completions.create(
            model="smollm",
            messages=[{"role": "user", "content": QUESTION}],
            temperature=0,
            max_tokens=120,
            stream=True,
        )
        print(f"\n> {QUESTION}\n")
        for chunk in stream:
            print(chunk.choices[0].delta.content or "", end="", flush=True)
        print("\n")
        return
    sys.exit(server.returncode)


def main() -> None:
    address, manifest = free_address(), Path(__file__).with_name("smollm.yaml")
    command = [sys.executable, "-m", "cake_runtime", "serve", "-f", str(manifest), "--api", address]
    with subprocess.Popen(command) as server:
        try:
            client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=0)
            ask_when_ready(client, server)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
