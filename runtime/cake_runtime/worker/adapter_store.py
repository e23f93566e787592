"""The LoRA adapters' weights that a worker has fetched. They outlast a master, as layers do."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import closing

import torch

from cake_planner.errors import CakeError
from cake_runtime.link.messages import AdapterLayer
from cake_runtime.model.lora import Adapter, LoraWeights
from cake_runtime.throttled_log import ThrottledLog
from cake_runtime.weights.adapters import layer_digest
from cake_runtime.weights.fetch import OnProgress
from cake_runtime.weights.origins import ByteRange, Origin

_warnings = ThrottledLog(logging.getLogger(__name__))

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

Shares = Sequence[Sequence[AdapterLayer]]
"""As in `Assignment.adapters`."""


class AdapterStore:
    def __init__(self) -> None:
        self._layers: dict[str, Adapter] = {}
        """By digest."""
        self._joined: dict[tuple[str, ...], Adapter] = {}
        """A stage tells by an adapter's identity that it has not changed."""

    def fetch(self, shares: Shares, master: Origin, progress: OnProgress) -> None:
        wanted = {layer.digest: layer for share in shares for layer in share}
        missing = [layer for digest, layer in wanted.items() if digest not in self._layers]
        for done, layer in enumerate(missing):
            data = bytearray()
            with closing(master.stream(ByteRange(layer.digest, 0, layer.size))) as pieces:
                for piece in pieces:
                    progress(done / len(missing), "fetching adapters")
                    data += piece
            if layer_digest(layer.modules, [data]) != layer.digest:
                raise CakeError(
                    "an adapter's weights do not have the digest that the master names; restart it",
                    "InvalidAdapter",
                )
            self._layers[layer.digest] = on_disk(_weights(layer, data))

    def keep_only(self, shares: Shares) -> None:
        wanted = {layer.digest for share in shares for layer in share}
        self._layers = {digest: own for digest, own in self._layers.items() if digest in wanted}
        self._joined = {key: own for key, own in self._joined.items() if wanted.issuperset(key)}

    def adapters(self, shares: Shares) -> list[Adapter]:
        """They must have been fetched."""
        keys = [tuple(layer.digest for layer in share) for share in shares]
        for key in set(keys) - self._joined.keys():
            self._joined[key] = {name: w for d in key for name, w in self._layers[d].items()}
        return [self._joined[key] for key in keys]


def on_disk(adapter: Adapter) -> Adapter:
    """The same weights, mapped from a file without a name, because no plan counts their memory.

    A stage computes with a copy of its own, and reads these again only to change its adapters.
    """
    if not (matrices := [matrix for pair in adapter.values() for matrix in pair]):
        return adapter
    sizes = [matrix.numel() for matrix in matrices]
    try:
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(matrix.contiguous().numpy().data for matrix in matrices)
            file.flush()
            # Python's mmap would hold a file descriptor for each layer of each adapter.
            mapped = torch.from_file(file.name, size=sum(sizes), dtype=torch.float32)
    except (OSError, RuntimeError) as error:
        _warnings.warning(
            "A copy of the adapters stays in memory; set TMPDIR to a folder with room for it "
            f"({getattr(error, 'strerror', None) or 'a file there cannot be mapped'})"
        )
        return adapter
    parts = iter(mapped.split(sizes))
    return {name: LoraWeights(*(next(parts).view_as(m) for m in w)) for name, w in adapter.items()}


def _weights(layer: AdapterLayer, data: bytearray) -> Adapter:
    weights, start = {}, 0
    for module in layer.modules:
        own, start = data[start : start + module.size], start + module.size
        numbers = torch.frombuffer(own, dtype=_DTYPES[module.dtype]).float()
        a, b = numbers.split([module.rank * module.columns, module.rank * module.features])
        b = b.mul_(module.scale).view(-1, module.rank)
        weights[module.name] = LoraWeights(a.view(module.rank, -1), b)
    return weights
