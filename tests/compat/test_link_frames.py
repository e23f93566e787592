"""A master and a worker of different releases read each other's messages."""

from pathlib import Path
from typing import get_args

import msgspec
import pytest
import yaml

from cake_runtime.link.messages import Message, decode, encode

FRAMES = yaml.safe_load((Path(__file__).parent / "release_0_1_0/link_frames.yaml").read_text())


def contains(ours, released):
    """Later releases may add fields, which the earlier one ignores."""
    if isinstance(released, dict):
        return all(key in ours and contains(ours[key], value) for key, value in released.items())
    if isinstance(released, list):
        return len(ours) == len(released) and all(map(contains, ours, released))
    return ours == released


@pytest.mark.parametrize("tag", FRAMES)
def test_a_released_frame_is_read_whole_and_written_back_alike(tag):
    frame = bytes.fromhex(FRAMES[tag])
    again = encode(decode(frame))
    assert contains(msgspec.msgpack.decode(again), msgspec.msgpack.decode(frame))


def test_the_tags_of_the_release_remain():
    assert {kind.__struct_config__.tag for kind in get_args(Message)} >= set(FRAMES)
