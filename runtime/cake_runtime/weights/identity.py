"""The identity of a model's weights: digests of its config, and of samples of its tensors.

No digest depends on a path, a file name or an offset, so a copy has the same identity however it
is sharded. Each part has its own digest, so a worker that holds only some layers can be checked.
Masters and workers of different releases compare these digests, so never change how one is made.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from cake_planner.model.checkpoint import CONFIG, Checkpoint, TensorInfo
from cake_planner.model.families import POOLING, canonical_name, text_config
from cake_planner.model.shape import EMBEDDING, HEAD
from cake_planner.model.vision import VISION, tower_tensors

Identity = dict[str, str]
"""Digests by name: of `config.json`, of a part such as `model.layers.3`, or of one tensor."""
Tensors = Mapping[str, TensorInfo]
"""Tensors by their canonical names."""
ReadSamples = Callable[[TensorInfo, list[range]], bytes]

VARIANT = "the GGUF variant"
VISION_CONFIG = "the vision tower's settings in config.json"
MAX_SPOT_CHECKS = 16
_SAMPLES, _SAMPLE_BYTES = 4, 4096
_MANY_TENSORS = 64
"""A part with more tensors has experts, and gets one sample of each to bound the reads."""
_COMPARED_ROWS = 8
_READERS = 16
"""On a network volume, a sample costs a round trip, so several are read at once."""
_NOT_COMPUTED_WITH = re.compile(
    "_.*|.*_token_id|architectures|(torch_)?dtype|transformers_version|use_cache"
)


def tensors_by_part(checkpoint: Checkpoint) -> dict[str, dict[str, TensorInfo]]:
    """The text model's tensors, grouped into layers, the embedding, the final norm and the head."""
    parts: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for stored, tensor in checkpoint.tensors.items():
        if name := canonical_name(stored):
            parts[part_of(name)][name] = tensor
    return dict(parts)


def all_parts(checkpoint: Checkpoint) -> dict[str, dict[str, TensorInfo]]:
    """The text model's parts, and the vision tower unless a bundle lacks it."""
    tower = tower_tensors(checkpoint)
    is_here = tower and all(tensor.file for tensor in tower.values())
    return tensors_by_part(checkpoint) | ({VISION: tower} if is_here else {})


def part_of(tensor_name: str) -> str:
    part = re.match(
        rf"model\.layers\.[0-9]+|(model\.embed_tokens|score|{VISION})(?=\.)", tensor_name
    )
    return part[0] if part else tensor_name.rpartition(".")[0]


def tied_head(tensors: Tensors) -> TensorInfo | None:
    """The first rows of the LM head, if the checkpoint stores one although its config ties it."""
    head = tensors.get(HEAD)
    if not head or head.shape != tensors[EMBEDDING].shape:
        return None
    height, width = head.shape
    rows = min(height, _COMPARED_ROWS)
    end = head.start + (head.end - head.start) // height * rows
    return replace(head, shape=(rows, width), end=end)


def config_digest(config: Mapping[str, Any]) -> str:
    settings = _computed_with(text_config(config))
    if isinstance(pooling := settings.get(POOLING), dict):  # A release may reword the notes.
        settings[POOLING] = pooling | {"notes": []}
    return _json_digest(settings)


def model_digests(checkpoint: Checkpoint) -> Identity:
    """The digests that need no weights. A commit names a GGUF model only with its variant."""
    digests = {CONFIG: config_digest(checkpoint.config)}
    if checkpoint.revision and checkpoint.shards:
        digests[VARIANT] = _digest([checkpoint.shards[0].encode()])
    if isinstance(tower := checkpoint.config.get("vision_config"), dict):
        # The projector's settings lie at the top level.
        outer = {k: v for k, v in checkpoint.config.items() if not k.endswith("_config")}
        digests[VISION_CONFIG] = _json_digest([_computed_with(tower), _computed_with(outer)])
    return digests


def part_digests(parts: Mapping[str, Tensors], read: ReadSamples) -> Identity:
    def chunks(tensors: Tensors) -> Iterable[bytes]:
        count = _SAMPLES if len(tensors) <= _MANY_TENSORS else 1
        for name, tensor in sorted(tensors.items()):
            yield _description(name, tensor)
            yield read(tensor, _samples(tensor.end - tensor.start, count))

    with ThreadPoolExecutor(_READERS, "identity") as pool:
        return dict(zip(parts, pool.map(_digest, map(chunks, parts.values())), strict=True))


def spot_checks(tensors: Tensors) -> list[str]:
    """The few tensors to compare where each sample costs a request to the Hub.

    A fine-tune may change only one kind of matrix, or only the last layers. So this takes the last
    tensor of each kind, and prefers the large ones.
    """
    in_order = sorted(tensors, key=lambda name: ([*map(int, re.findall("[0-9]+", name))], name))
    last_of_kind = {re.sub(r"\.[0-9]+\.", ".", name): name for name in in_order}.values()
    by_size = sorted(last_of_kind, key=lambda name: tensors[name].start - tensors[name].end)
    return by_size[:MAX_SPOT_CHECKS]


def spot_sample(tensor: TensorInfo) -> range:
    """The bytes of a tensor that a spot check reads. Its end may be padding, so not those."""
    size = tensor.end - tensor.start
    return range(size // 2, min(size // 2 + _SAMPLE_BYTES, size))


def spot_digest(name: str, tensor: TensorInfo, sample: bytes) -> str:
    return _digest([_description(name, tensor), sample])


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """The names whose digests differ, among those that both sides know."""
    return [name for name, digest in ours.items() if theirs.get(name, digest) != digest]


def _computed_with(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not _NOT_COMPUTED_WITH.fullmatch(key)}


def _json_digest(settings: object) -> str:
    return _digest([json.dumps(settings, sort_keys=True).encode()])


def _samples(size: int, count: int) -> list[range]:
    """The last sample ends the tensor, which a copy into a preallocated file writes last."""
    if size <= count * _SAMPLE_BYTES:
        return [range(size)]
    last = size - _SAMPLE_BYTES
    starts = [last * index // (count - 1) for index in range(count - 1)] + [last]
    return [range(start, start + _SAMPLE_BYTES) for start in starts]


def _description(name: str, tensor: TensorInfo) -> bytes:
    return json.dumps([name, tensor.dtype, tensor.shape]).encode()


def _digest(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:32]
