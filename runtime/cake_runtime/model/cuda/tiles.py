"""Chooses a matmul's tile size with pure functions. `benchmarks.gpu_products` times the choices."""

from typing import NamedTuple

from cake_runtime.model.cuda.card import Card
from cake_runtime.model.cuda.layouts import WeightLayout

ROW_CLASSES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
"""A batch's row count is rounded up to one of these to pick a tile, so a warm-up with these counts
compiles every variant."""

_MAX_SPLITS = 8
_MAX_GRAPH_ROWS = 128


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
    early: bool = False


def for_matrix(
    card: Card, layout: WeightLayout, rows: int, features: int, columns: int
) -> Tile | None:
    """Returns None if the matmul should go to cuBLAS."""
    rows = next((size for size in ROW_CLASSES if size >= rows), ROW_CLASSES[-1])
    if rows > (1 if layout == WeightLayout.FLOAT else 256 if card.tensor_cores else 32):
        return None
    tile = for_rows(card, layout, rows, columns)
    programs, splits = -(-features // tile.features) * -(-rows // tile.rows), 1
    most = 1 if rows == 1 else min(_MAX_SPLITS, columns // (2 * tile.width))
    while 2 * splits <= most and programs * splits < 1.5 * card.processors:
        splits *= 2
    return tile._replace(splits=splits)


def for_rows(card: Card, layout: WeightLayout, rows: int, columns: int) -> Tile:
    if rows == 1:
        # A thread reads 16 bytes of each feature. Any other width makes threads exchange weights.
        per_warp = 32 * {WeightLayout.FLOAT: 8, WeightLayout.INT8: 16, WeightLayout.FP8: 16}.get(
            layout, 32
        )
        warps = next((w for w in (4, 2) if -columns % (w * per_warp) <= columns / 7), 1)
        return Tile(1, 8, warps * per_warp, warps, stages=1, prefetch=warps * per_warp)
    if not card.tensor_cores:
        return Tile(16, 32, 64, stages=1)
    if rows >= 128:
        return Tile(128, 128, 64, warps=8)
    return Tile(max(rows, 16), 64, 128, stages=3 if layout == WeightLayout.FLOAT else 4)


def expert_rows(card: Card, rows: int, top_k: int, experts: int) -> int | None:
    """Returns the rows of an expert's tile, or None if cuBLAS should run the experts one by one."""
    average = rows * top_k / experts  # The rows that each expert gets.
    if rows == 1:
        return 1
    if not card.tensor_cores:
        return None if rows > _MAX_GRAPH_ROWS and average >= 32 else 1 if average < 2 else 16
    return 16 if average <= 8 else 32 if average <= 16 else 64 if average <= 64 else 128


def all_expert_rows(card: Card) -> tuple[int | None, ...]:
    return (1, 16, 32, 64, 128) if card.tensor_cores else (1, 16, None)


KV_SPLITS = 32


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int = 4
    stages: int = 2
    splits: int = 1
    prefetch: bool = False
    merge_warps: int = 4


def for_attention(
    card: Card, programs: int, dim: int, padded_dim: int, decodes: bool
) -> AttentionTile:
    queries = keys = min(max((8192 if card.tensor_cores else 2048) // padded_dim, 16), 64)
    splits = 1
    if decodes:
        queries, splits = 16, min(-(-4 * card.processors // programs), KV_SPLITS)
    if not card.tensor_cores and dim > 512:
        queries //= 2
    return AttentionTile(queries, keys, 4, 2 if card.tensor_cores else 1, splits)
