"""Steady requests and open streams through a cluster's Service, with no retries."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.e2e import answers, hub

QUESTION = "Write a long story about a fox."
LENGTHS = 2, 120
"""One client's requests are short. The other has a stream open at nearly every moment."""


def url_of(namespace, service):
    return f"http://{namespace.get(f'service/{service}')['spec']['clusterIP']}:8080"


def ask(url, key, tokens, model=hub.MODEL):
    return "".join(answers.streamed(url, QUESTION, key, tokens, model))


@contextmanager
def steady_traffic(url, key=lambda: "unused", model=hub.MODEL):
    """Fails on exit unless every request succeeded with the text that it had at first."""
    stop = threading.Event()

    def client(tokens, expected):
        count = 0
        while not stop.is_set() or not count:
            assert ask(url, key(), tokens, model) == expected
            count += 1
            time.sleep(0.5)
        return count

    with ThreadPoolExecutor() as pool:
        clients = [
            pool.submit(client, tokens, ask(url, key(), tokens, model)) for tokens in LENGTHS
        ]
        started = time.monotonic()
        try:
            yield
        finally:
            stop.set()
        counts = [each.result() for each in clients]
    print(f"{counts[0]} requests and {counts[1]} streams in {time.monotonic() - started:.0f} s")
