"""Draws a plan in the terminal."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from cake_planner.batching import BLOCK_TOKENS
from cake_planner.model.memory import DTYPE_BYTES, GIB, gib
from cake_planner.model.shape import ModelShape
from cake_planner.placement.cluster import ClusterPlan
from cake_planner.placement.split import Plan
from cake_planner.schema.manifest import Manifest

_NAMES_PER_REASON = 8
_BAR = 60
"""The width in characters of the largest device's bar."""


def plain(text: str, style: str = "") -> Text:
    """Text in which neither rich markup nor terminal escape codes are interpreted."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), style)


def table(*headings: str) -> Table:
    """A heading that begins with > marks a right-aligned column of numbers."""
    columns = (
        Column(h[1:], justify="right", no_wrap=True) if h[0] == ">" else Column(h, overflow="fold")
        for h in headings
    )
    return Table(*columns, box=None, pad_edge=False)


def product_of(product: str, ranks: int) -> str:
    return f"{ranks} x {product}" if ranks > 1 else product


def draft_place(node: str, layers: str, size: int) -> str:
    return f"the draft model takes {gib(size)} on {node}, beside layers {layers}"


def tower_place(node: str, size: int) -> str:
    return f"the vision tower takes {gib(size)} on {node}"


def show_plan(console: Console, cluster: Manifest, shape: ModelShape, planned: ClusterPlan) -> None:
    load = planned.workload
    stored = load.dtype if load.quantization == "none" else load.quantization
    title = (
        f"{cluster.name}: {shape.family}, {shape.layer_count} layers in {stored}, "
        f"context {load.context}, concurrency {load.concurrency}"
    )
    if size := load.adapter_weights * DTYPE_BYTES[load.dtype] * shape.layer_count:
        title += f", adapters {gib(size)}"
    console.print(plain(title, "bold"), end="\n\n", soft_wrap=True)
    for number, pipeline in planned.pipelines.items():
        if cluster.spec.replicas > 1:
            console.print(plain(f"Pipeline {number}", "bold"))
        _show_pipeline(console, shape, pipeline.plan)
    if planned.pipelines:
        legend = [plain(f"{mark} {part}  ", style) for part, mark, style in _parts(console)]
        console.print(Text.assemble(*legend, "(sizes in GiB)"), soft_wrap=True)
    else:
        console.print("With 0 replicas it uses no device.")
    show_skipped(console, planned.skipped)
    show_notes(console, [*planned.notes, *planned.hints])


def _show_pipeline(console: Console, shape: ModelShape, split: Plan) -> None:
    rows = table("NODE", "PRODUCT", "LAYERS", ">WEIGHTS", ">KV", ">FREE", ">MEMORY")
    bars = Table.grid(Column(overflow="fold"), Column(no_wrap=True), padding=(0, 2))
    largest = max(stage.device.memory_bytes for stage in split.stages)
    longest_name = max(len(stage.device.node) for stage in split.stages)
    width = min(max(console.width - longest_name - 2, _BAR // 3), _BAR)
    for stage in split.stages:
        device = stage.device
        free = device.usable_bytes - stage.used_bytes
        amounts = stage.weight_bytes, stage.kv_bytes, free, device.memory_bytes
        product = product_of(device.product, device.ranks)
        cells = device.node, product, str(stage.layers), *(f"{n / GIB:.2f}" for n in amounts)
        rows.add_row(*map(plain, cells))
        overhead = device.memory_bytes - device.usable_bytes + stage.activation_bytes
        sizes = stage.weight_bytes + stage.draft_bytes, stage.kv_bytes, overhead, free
        bars.add_row(plain(device.node), _bar(console, [width * size / largest for size in sizes]))
    summary = _capacity(shape, split)
    if (ranks := split.stages[0].device.ranks) > 1:
        summary += f"\nEach stage has {ranks} ranks, and the sizes are those of one."
    for stage in split.stages:
        if stage.host_bytes:
            where = f"{stage.device.node} keeps {gib(stage.host_bytes)} of the experts"
            summary += f"\n{where} of layers {stage.layers} in its host's memory."
        if stage.vision_bytes:
            summary += f"\nOf the weights, {tower_place(stage.device.node, stage.vision_bytes)}."
        if stage.draft_bytes:
            place = draft_place(stage.device.node, str(stage.layers), stage.draft_bytes)
            summary += f"\nThe estimate counts no draft tokens; {place}."
    console.print(rows, "", bars, "")
    console.print(*map(plain, summary.splitlines()), sep="\n", end="\n\n", soft_wrap=True)


def _capacity(shape: ModelShape, split: Plan) -> str:
    cache = f"The KV cache holds {split.kv_blocks * BLOCK_TOKENS:,} tokens."
    if pooling := shape.pooling:
        result = f"a vector of {pooling.dimensions}" if pooling.task == "embed" else "a score"
        cache = "It has no KV cache." if pooling.encoder else cache
        return f"The model gives {result} for each input. {cache}"
    measured = sum(stage.device.measured for stage in split.stages)
    basis = f", measured for {measured} of {len(split.stages)} stages" * bool(measured)
    return (
        f"{cache} One request gets at best {1 / split.token_seconds:,.1f} tokens/s, estimated from "
        f"memory bandwidth{basis}."
    )


def _parts(console: Console) -> list[tuple[str, str, str]]:
    marks = "█▓▒░" if console.encoding.startswith("utf") else "#=-."
    names = "weights", "KV cache", "activations and reserve", "free"
    return list(zip(names, marks, ("cyan", "magenta", "yellow", "green"), strict=True))


def _bar(console: Console, widths: Sequence[float]) -> Text:
    """Rounds the edges, so that errors do not add up. Weights and any KV cache always show."""
    bar = Text()
    parts = zip(widths, accumulate(widths), _parts(console), strict=True)
    for index, (width, edge, (_, mark, style)) in enumerate(parts):
        bar.append(mark * max(round(edge) - len(bar), index < 2 and width > 0), style)
    return bar


def show_notes(console: Console, notes: Sequence[str]) -> None:
    for note in notes:
        console.print(plain(f"Note: {note}"), soft_wrap=True)


def show_skipped(console: Console, skipped: Sequence[Mapping[str, str]]) -> None:
    nodes_by_reason = defaultdict(list)
    for entry in skipped:
        nodes_by_reason[entry["reason"]].append(entry["node"])
    for reason, nodes in nodes_by_reason.items():
        names = ", ".join(nodes[:_NAMES_PER_REASON])
        if len(nodes) > _NAMES_PER_REASON:
            names += f" and {len(nodes) - _NAMES_PER_REASON} more"
        console.print(plain(f"Skipped {names}: {reason}", "yellow"), soft_wrap=True)
