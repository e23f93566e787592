"""Keeps requests' block tables, in the main block pool and in that of windowed layers. Pure."""

from bisect import bisect_left
from collections.abc import Sequence

from cake_planner.batching import BLOCK_TOKENS, blocks_for
from cake_runtime.master.image_spans import cut_by
from cake_runtime.master.kv_cache import BlockPool, extend_block_hashes
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.request import Request
from cake_runtime.master.sliding_window import SlidingWindowManager


class KvCacheManager:
    def __init__(self, blocks: int, limits: BatchLimits, prefix_cache: bool) -> None:
        self.pool = BlockPool(blocks)
        self.window: SlidingWindowManager | None = None
        if limits.window_blocks:
            self.window = SlidingWindowManager(limits.window, limits.window_blocks)
        self._prefix_cache = prefix_cache

    def prefix_hashes(self, request: Request) -> list[bytes]:
        """Logits are not cached, so the last token always runs, as does each that is unscored."""
        if self._prefix_cache:
            _hash_blocks(request, len(request.tokens) - 1)
        if unscored := request.unscored:
            return request.block_hashes[: unscored.start // BLOCK_TOKENS]
        return request.block_hashes

    def cached_tokens(self, request: Request) -> int:
        """A quick estimate of how much of a waiting request is in the prefix cache."""
        return bisect_left(self.prefix_hashes(request), True, key=self.pool.lacks) * BLOCK_TOKENS

    def allocate(self, request: Request, shared: Sequence[int], spare: int) -> bool:
        """Gives a request its block tables, which begin with what it can use of the `shared`
        prefix. It fails if that would leave fewer than `spare` blocks free."""
        hashes, tokens = request.block_hashes, len(request.tokens)
        cached = self._usable_prefix(request, len(shared))
        fresh = blocks_for(tokens) - cached
        if not self.pool.has_room(fresh + spare, shared[:cached]):
            return False
        if self.window:
            request.window_table = self.window.admit(hashes, cached, len(shared), tokens, spare)
            if request.window_table is None:
                return False
        request.block_table = self.pool.allocate(fresh, shared[:cached]) or []
        request.cached_blocks, request.sent = cached, cached * BLOCK_TOKENS
        return True

    def _usable_prefix(self, request: Request, blocks: int) -> int:
        """A prefix needs its last window, and may not end within a bidirectional image."""
        while True:
            if self.window:
                blocks = self.window.usable_prefix(request.block_hashes, blocks)
            if not (image := cut_by(request.images, blocks * BLOCK_TOKENS)):
                return blocks
            blocks = image.start // BLOCK_TOKENS

    def extend_window(self, request: Request, tokens: int, spare: int = 0) -> int:
        """Returns for how many of `tokens` the windowed layers have blocks, if there are any."""
        table = request.window_table
        return self.window.extend(table, tokens, spare) if self.window and table else tokens

    def extend(self, request: Request, tokens: int) -> bool:
        if self.window and self.extend_window(request, tokens) < tokens:
            return False
        if (missing := blocks_for(tokens) - len(request.block_table)) <= 0:
            return True
        blocks = self.pool.allocate(missing)
        request.block_table += blocks or []
        return blocks is not None

    def record_computed(self, request: Request, computed: int) -> None:
        """Caches the blocks that are now full, and frees those that have left the window."""
        request.computed, window, table = computed, self.window, request.window_table
        if self._prefix_cache and computed // BLOCK_TOKENS > request.cached_blocks:
            _hash_blocks(request, computed)
            for index in range(request.cached_blocks, computed // BLOCK_TOKENS):
                self.pool.cache_block(request.block_table[index], request.block_hashes[index])
                if window and table:
                    window.cache_block(table, index, request.block_hashes[index])
            request.cached_blocks = computed // BLOCK_TOKENS
        if window and table:
            window.advance(table, computed)

    def free(self, request: Request) -> None:
        self.pool.free_blocks(request.block_table)
        if self.window and request.window_table:
            self.window.pool.free_blocks(request.window_table.blocks)
        request.block_table, request.window_table = [], None
        request.sent = request.computed = 0
        request.allocation += 1


def _hash_blocks(request: Request, length: int) -> None:
    salt = b"long" * request.long_rope + (
        b"adapter %d" % request.adapter if request.adapter else b""
    )
    extend_block_hashes(request.block_hashes, request.tokens, length, salt, request.images)
