"""The budgets that a measurement must meet, and its row in the summary table."""

import math

from cake_planner.model.memory import MIB
from tests.cuda_stub.batches import STREAMS
from tests.cuda_stub.measure import step_name

KERNELS_A_LAYER = 25
KERNELS_FOR_RANKS = 8
"""Two for each of a layer's two sums over the ranks, and four for a share of the embedding."""

HEADINGS = (
    "Model, card, weights",
    "Kernels a layer",
    "Outside the graph",
    "Replays",
    "Syncs",
    "Late compiles",
    "Tensors MiB",
    "Peak MiB",
    "Planned MiB",
)


def breaches(measurement):
    """Maps each exceeded budget to the places where it is exceeded. Empty if all are met."""
    found = {}
    for budget, place in _breaches(measurement):
        found.setdefault(budget, []).append(place)
    return found


def mib_over_the_plan(measurement):
    peak = _fullest(measurement)
    return math.ceil((peak.taken - peak.planned) / MIB)


def table_row(case, measurement):
    """Reports the worst split. A pair of figures is for a greedy step of 1 stream and of 32."""
    splits = measurement.splits
    steps = [counts for split in splits for counts in split.decoding.values()]
    batches = [*steps, *(counts for split in splits for counts in split.others.values())]

    def pair(count):
        worst = (max(count(s, s.decoding[n, "greedy"]) for s in splits) for n in (1, STREAMS))
        return ", ".join(f"{figure:g}" for figure in worst)

    return (
        str(case),
        pair(_kernels_a_layer),
        pair(lambda _, counts: counts.kernels),
        _span([counts.replays for counts in steps]),
        _span([counts.syncs for counts in steps]),
        str(sum(counts.module_loads for counts in batches)),
        *(f"{size // MIB:,}" for size in _fullest(measurement)),
    )


def _breaches(measurement):
    yield from (("faults", fault) for fault in measurement.faults)
    yield from (("fast paths", f"{path}: {why}") for path, why in measurement.lost_paths.items())
    for split in measurement.splits:
        where = f"layers {split.layers}"
        for name, (tensors, taken, planned) in split.peaks.items():
            if taken > planned:
                sizes = f"{taken // MIB} MiB ({tensors // MIB} in tensors) of {planned // MIB}"
                yield "memory", f"{where}, {name}: {sizes}"
        steps = {step_name(*key): counts for key, counts in split.decoding.items()}
        for name, counts in steps.items():
            if counts.replays != 1:
                yield "replays", f"{where}, {name}: {counts.replays}"
            if counts.syncs != 1:
                yield "syncs", f"{where}, {name}: {counts.syncs}"
            kernels = _kernels_a_layer(split, counts)
            most = KERNELS_A_LAYER + KERNELS_FOR_RANKS * (measurement.ranks > 1)
            if measurement.fits_decoder and kernels > most:
                yield "kernels", f"{where}, {name}: {kernels:g} a layer"
        for name, counts in (steps | split.others).items():
            if counts.module_loads:
                yield "late compiles", f"{where}, {name}: {counts.module_loads}"


def _fullest(measurement):
    peaks = (peak for split in measurement.splits for peak in split.peaks.values())
    return max(peaks, key=lambda peak: peak.taken - peak.planned)


def _kernels_a_layer(split, counts):
    """Includes the embedding's and the head's kernels, so a full model has fewer for each layer."""
    return counts.replayed_kernels / len(split.layers)


def _span(figures):
    least, most = min(figures), max(figures)
    return str(most) if least == most else f"{least}-{most}"
