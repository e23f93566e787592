"""The KV cache manager: it allocates and frees KV blocks, and keeps the prefix cache.

A freed block keeps its hash, and so stays in the prefix cache, until its space is reused.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from cake_planner.batching import BLOCK_TOKENS
from cake_runtime.batch import ImageSpan
from cake_runtime.master.image_spans import overlapping


def extend_block_hashes(
    hashes: list[bytes],
    tokens: Sequence[int],
    length: int,
    salt: bytes = b"",
    images: Sequence[ImageSpan] = (),
) -> None:
    """Appends the hashes of the full blocks in `tokens[:length]`. Each covers all earlier tokens
    too, and their images."""
    for start in range(len(hashes) * BLOCK_TOKENS, length - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        block = array("i", tokens[start : start + BLOCK_TOKENS]).tobytes()
        for image in overlapping(images, start, start + BLOCK_TOKENS) if images else ():
            block += b"%d:%b" % (image.start, image.digest)
        hashes.append(hashlib.sha256((hashes[-1] if hashes else salt) + block).digest())


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts = [0] * size
        self._empty: OrderedDict[int, None] = OrderedDict.fromkeys(range(size))
        self._unlikely: OrderedDict[int, None] = OrderedDict()
        self._cached: OrderedDict[int, None] = OrderedDict()
        """The free blocks are in these three queues, in the order of their eviction."""
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._unlikely) + len(self._cached)

    def lacks(self, block_hash: bytes) -> bool:
        return block_hash not in self._block_of

    def find_cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is in the prefix cache."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._block_of:
                break
            blocks.append(self._block_of[block_hash])
        return blocks

    def has_room(self, count: int, shared: Sequence[int]) -> bool:
        return count + sum(not self._ref_counts[block] for block in shared) <= self.free

    def allocate(self, count: int, shared: Sequence[int] = (), spare: int = 0) -> list[int] | None:
        """Allocates `count` new KV blocks, and returns a block table of `shared` followed by them.

        Returns None if that would leave fewer than `spare` blocks free.
        """
        if not self.has_room(count + spare, shared):
            return None
        blocks = list(shared)
        for block in shared:
            self._unlikely.pop(block, None)
            self._cached.pop(block, None)
        for _ in range(count):
            block, _ = (self._empty or self._unlikely or self._cached).popitem(last=False)
            if block in self._hash_of:
                del self._block_of[self._hash_of.pop(block)]
            blocks.append(block)
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def cache_block(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_of:
            self._block_of[block_hash], self._hash_of[block] = block, block_hash

    def free_blocks(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        """Frees each of these KV blocks that no other request shares."""
        # A prefix is useless without its start, so its last block is evicted first.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_of:
                (self._unlikely if evict_first else self._cached)[block] = None
            else:  # The block that was used last is reused first, so unused memory stays untouched.
                self._empty[block] = None
                self._empty.move_to_end(block, last=False)
