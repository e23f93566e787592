import json
import socket
import time
from random import Random

import pytest

from benchmarks.delayed_link import delayed
from benchmarks.drafts import same_text
from benchmarks.replay import Recording, ReplayStandIn, acceptance
from benchmarks.server import Stream, concurrent_rate, free_address, serial_rate
from cake_planner.batching import BLOCK_TOKENS
from cake_runtime.batch import Chunk, LogitsParams

PROMPT = list(range(BLOCK_TOKENS - 1))
RECORDING = Recording(PROMPT, [70, 71, 72, 73], [(70, -0.1), (71, -0.2), (99, -3.0), (73, -0.4)])


def stream(*progress, delta=None):
    body = {"choices": [{"delta": delta or {}}]}
    events = [(at, json.dumps(body | {"usage": {"completion_tokens": n}})) for at, n in progress]
    return Stream(events=events)


def connect(address):
    return socket.create_connection(tuple(address.split(":")), timeout=30)


def test_a_serial_rate_leaves_out_every_token_of_the_first_event():
    assert serial_rate([stream((5, 3), (6, 7), (7, 9)), stream((20, 1), (22, 11))]) == 4


def test_a_concurrent_rate_counts_tokens_while_all_streams_run():
    early, late = stream((0, 1), (1, 3), (2, 7), (3, 9)), stream((1, 1), (3, 5), (9, 9))
    assert concurrent_rate([early, late]) == (6 + 4) / 2


def test_sides_whose_tool_calls_differ_are_not_compared():
    def ask(arguments):
        return [stream((0, 1), delta={"tool_calls": [{"function": {"arguments": arguments}}]})]

    first, same, other = same_text(["{}", "{}", "[]"], ask, len)
    assert first() == same() == 1
    with pytest.raises(RuntimeError, match="a reply should be"):
        other()


def test_a_delayed_link_delays_both_directions_and_keeps_bytes_and_the_end_in_order():
    data = Random(0).randbytes(3 << 20)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        delayed(f"127.0.0.1:{listener.getsockname()[1]}", 0.05) as address,
        connect(address) as near,
        listener.accept()[0] as far,
    ):
        for sender, receiver in (near, far), (far, near):
            sent = time.monotonic()
            sender.sendall(b"x")
            assert receiver.recv(1) == b"x"
            assert time.monotonic() - sent >= 0.05
        far.sendall(data)
        far.close()
        with near.makefile("rb") as received:
            assert received.read() == data


def test_a_delayed_link_to_a_closed_port_closes():
    with delayed(free_address(), 0.001) as address, connect(address) as near:
        assert near.recv(1) == b""


def test_a_replayed_model_verifies_drafts_against_the_recorded_reply():
    model = ReplayStandIn(None, 0, [RECORDING], is_draft=False)
    assert model.sample([Chunk(PROMPT, 0, [5], 1)]).tokens == [70]
    wrong = model.sample([Chunk([70, 71, 99], len(PROMPT), [5, 2], 3)])
    assert wrong.tokens[:2] == [71, 72]
    assert model.sample([Chunk([72], len(PROMPT) + 2, [5, 2], 1)]).tokens == [73]


def test_a_replayed_draft_is_as_confident_after_a_wrong_token_as_in_the_recording():
    draft = ReplayStandIn(None, 0, [RECORDING], is_draft=True)

    def guess(*reply):
        steering = LogitsParams(top_logprobs=0)
        result = draft.sample([Chunk([*PROMPT, *reply], 0, [0, 1], 1, steering=steering)])
        return result.tokens[0], result.logprobs[0].logprob

    assert [guess(*RECORDING.reply[:length]) for length in range(4)] == RECORDING.guesses
    assert {guess(70, wrong) for wrong in range(100, 150)} == set(RECORDING.guesses)
    assert acceptance([RECORDING]) == 0.75
