"""Which tile a product takes. Pure; `python -m benchmarks.gpu_products` measures the choices."""

from typing import NamedTuple

from cake_runtime.model.cuda.card import Card
from cake_runtime.model.cuda.layouts import Layout

FEW_ROWS = 64
ROW_CLASSES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
"""A batch is tiled as the next of these would be, so these compile every variant."""


class Tile(NamedTuple):
    """What one program of `product` takes."""

    rows: int
    features: int
    width: int
    """Columns at a time."""
    warps: int = 4
    stages: int = 3
    splits: int = 1
    """Programs that share the columns."""
    prefetch: int = 0
    """Columns that it asks for before the kernels ahead of it have ended."""


def for_matrix(card: Card, layout: Layout, rows: int, features: int, columns: int) -> Tile | None:
    """None leaves the product to cuBLAS."""
    rows = _row_class(rows)
    if rows == 1:
        return _one_row(layout, columns)
    if layout == Layout.FLOAT or rows > (256 if card.tensor_cores else 32):
        return None
    tile = _rows(card, layout, rows)
    programs = -(-features // tile.features) * -(-rows // tile.rows)
    splits = 1
    while (
        splits < 8
        and programs * splits < 1.5 * card.processors
        and columns >= 4 * splits * tile.width
    ):
        splits *= 2
    return tile._replace(splits=splits)


def expert_rows(card: Card, rows: int, choices: int, experts: int) -> int | None:
    """The rows of an expert's tile. None leaves the experts to cuBLAS, one by one."""
    rows = _row_class(rows)
    each = rows * choices / experts
    if rows == 1:
        return 1
    if not card.tensor_cores:
        return None if rows > 128 and each >= 32 else 1 if each < 2 else 16
    return 16 if each <= 8 else 32 if each <= 16 else 64 if each <= 64 else 128


def for_experts(card: Card, layout: Layout, rows: int, features: int, columns: int) -> Tile:
    return _one_row(layout, columns) if rows == 1 else _rows(card, layout, rows)


def _row_class(rows: int) -> int:
    return next((size for size in ROW_CLASSES if size >= rows), ROW_CLASSES[-1])


def _one_row(layout: Layout, columns: int) -> Tile:
    chunk = {Layout.FLOAT: 8, Layout.INT4: 32}.get(layout, 16)
    warps = next(w for w in (4, 2, 1) if w == 1 or columns % (32 * chunk * w) == 0)
    return Tile(1, 8, 32 * chunk * warps, warps, 1, prefetch=32 * chunk * warps)


def _rows(card: Card, layout: Layout, rows: int) -> Tile:
    if not card.tensor_cores:
        return Tile(16, 32, 64, stages=1)
    if rows >= 128:
        return Tile(128, 128, 64, 8)
    return Tile(max(rows, 16), 64, 128, 4, 4 if layout != Layout.FLOAT else 3)
