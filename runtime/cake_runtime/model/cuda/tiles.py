"""Chooses the tiles of matmuls and attention with pure functions of the GPU's properties.

The rules come from sweeps on an H100. `benchmarks.gpu_products` times the matmuls' tiles.
"""

from typing import NamedTuple

from cake_runtime.model.cuda.card import Card
from cake_runtime.model.cuda.layouts import WeightLayout

ROW_CLASSES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
"""A batch's row count is rounded up to one of these to pick a tile, so a warm-up with these counts
compiles every variant."""

_MAX_SPLITS = 8
_MAX_GRAPH_ROWS = 128
_WARPS_PER_PROCESSOR = 6
"""A matmul is split until each SM has a program, and this many warps."""
_REGISTERS = 128
"""With this many registers for a thread, an SM holds 16 warps."""
_MIN_DOT = 16
_MAX_SCALAR_DIM = 512
"""Without tensor cores, the smallest tiles of a wider head exceed Turing's shared memory."""


class Tile(NamedTuple):
    """The part of a matmul that one program computes, and its launch options."""

    rows: int
    features: int
    width: int
    """The input columns that the program reads in each step."""
    warps: int = 4
    stages: int = 3
    splits: int = 1
    """The number of programs that share the input columns (split-K)."""
    prefetch: int = 0
    """The columns that the program prefetches while earlier kernels are still running."""
    registers: int | None = None
    """The most registers that a thread may use."""


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    stages: int
    splits: int
    """The number of programs that share the keys (split-KV)."""
    max_splits: int
    """The power of two for which the merge is compiled. It is 1 if there is no merge."""


def for_matrix(
    card: Card, layout: WeightLayout, rows: int, features: int, columns: int
) -> Tile | None:
    """Returns None if the matmul should go to cuBLAS."""
    if rows > _most_rows(card, layout):
        return None
    rows = _row_class(rows)
    tile = for_rows(card, layout, rows, columns)
    if rows == 1:
        return tile
    programs, splits = cdiv(features, tile.features) * cdiv(rows, tile.rows), 1
    enough = card.processors * max(_WARPS_PER_PROCESSOR / tile.warps, 1)
    most = min(_MAX_SPLITS, columns // (2 * tile.width))
    while 2 * splits <= most and programs * splits < enough:
        splits *= 2
    return tile._replace(splits=splits, prefetch=2 * tile.width if rows <= 32 else 0)


def for_rows(card: Card, layout: WeightLayout, rows: int, columns: int) -> Tile:
    if rows == 1:
        return _for_one_row(layout, columns)
    if not card.tensor_cores:
        return Tile(_MIN_DOT, 32, 64, stages=1)
    if rows >= 128:
        return Tile(128, 128, 64, warps=8, registers=_REGISTERS if card.warpgroups else None)
    rows = max(rows, _MIN_DOT)
    if layout == WeightLayout.FLOAT:
        return Tile(rows, 64, 128, stages=4 if rows <= 32 else 3)
    if rows == 64 and card.warpgroups:
        return Tile(64, 128, 128, warps=8, registers=_REGISTERS)
    # 256 nibbles fill a cache line, but such a step takes many registers.
    wide = rows <= {WeightLayout.INT4: 32, WeightLayout.GROUPED: 16}.get(layout, 0)
    return Tile(rows, 64, 256 if wide else 128)


def expert_rows(card: Card, rows: int, top_k: int, experts: int) -> int | None:
    """Returns the rows of an expert's tile, or None if cuBLAS should run the experts one by one."""
    average = rows * top_k / experts  # The rows that each expert gets.
    if rows == 1 or average <= 1 / 2:
        return 1
    if not card.tensor_cores:
        return None if rows > _MAX_GRAPH_ROWS and average >= 32 else 1 if average < 2 else 16
    return 16 if average <= 12 else 32 if average <= 32 else 64 if average <= 64 else 128


def all_expert_rows(card: Card) -> tuple[int | None, ...]:
    return (1, 16, 32, 64, 128) if card.tensor_cores else (1, 16, None)


def for_attention(
    card: Card, rows: int, kv_heads: int, group: int, dim: int, padded_dim: int, decodes: bool
) -> AttentionTile:
    """`group` query heads share a KV head. `padded_dim` is the widest tile of a head of `dim`."""
    if card.tensor_cores:
        keys, stages = min(max(8192 // padded_dim, _MIN_DOT), 128), 2
    else:
        keys, stages = min(max(2048 // padded_dim, _MIN_DOT), 64), 1
    queries = _MIN_DOT if decodes else min(keys, 64)
    if card.warpgroups and not decodes and padded_dim <= 256:
        # wgmma takes 64 queries. Triton needs five stages to load two tiles through a block table.
        queries, keys, stages = 64, max(keys, 64), 5
    if not card.tensor_cores and dim > _MAX_SCALAR_DIM:
        queries //= 2
    if decodes:
        most = min(1 << max(card.processors // kv_heads, 1).bit_length(), 64 if rows <= 4 else 16)
        splits = cdiv(4 * card.processors, rows * kv_heads)
    else:  # A short chunk of a long prompt also has too few tiles to fill the GPU.
        splits = 2 * card.processors // (cdiv(_row_class(rows) * group, queries) * kv_heads)
        most = 16 if splits > 1 and rows <= ROW_CLASSES[-2] else 1
    return AttentionTile(queries, keys, stages, max(min(splits, most), 1), most)


def cdiv(dividend: int, divisor: int) -> int:
    """Triton's own `cdiv` and `next_power_of_2` take microseconds, which a launch cannot spare."""
    return -(-dividend // divisor)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _row_class(rows: int) -> int:
    return min(next_power_of_2(rows), ROW_CLASSES[-1])


def _most_rows(card: Card, layout: WeightLayout) -> int:
    if layout == WeightLayout.FLOAT:  # cuBLAS's kernels do not start early.
        return 32 if card.warpgroups else 1
    return 512 if card.warpgroups else 256 if card.tensor_cores else 32


def _for_one_row(layout: WeightLayout, columns: int) -> Tile:
    # A thread reads 16 bytes of each feature. Any other width makes threads exchange weights.
    per_warp = 32 * {WeightLayout.FLOAT: 8, WeightLayout.INT8: 16, WeightLayout.FP8: 16}.get(
        layout, 32
    )
    floats = layout == WeightLayout.FLOAT
    choices = (8, 4, 2) if floats and columns >= 16 * per_warp else (4, 2)
    warps = next((w for w in choices if -columns % (w * per_warp) <= columns / 7), 1)
    if floats:  # Small programs keep every SM busy to the end.
        return Tile(1, min(16 // warps, 8), warps * per_warp, warps, stages=1)
    # Eight features share the work of scaling the inputs.
    return Tile(1, 8, warps * per_warp, warps, stages=1, registers=_REGISTERS)
