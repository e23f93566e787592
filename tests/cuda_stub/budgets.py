"""What a measurement must stay within, and its row of the table."""

from cake_planner.memory import MIB
from tests.cuda_stub.batches import STREAMS

KERNELS_A_LAYER = 25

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
    """By budget, where it is broken. Empty when all is well."""
    found = {}
    for budget, place in _breaches(measurement):
        found.setdefault(budget, []).append(place)
    return found


def table_row(case, measurement):
    """The worst of the splits. A pair is for a greedy step of 1 stream and of 32."""
    splits = measurement.splits
    steps = [counts for split in splits for counts in split.decoding.values()]
    batches = [*steps, *(counts for split in splits for counts in split.others.values())]
    fullest = max(splits, key=lambda split: split.peak_bytes - split.planned_bytes)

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
        f"{fullest.tensor_bytes // MIB:,}",
        f"{fullest.peak_bytes // MIB:,}",
        f"{fullest.planned_bytes // MIB:,}",
    )


def _breaches(measurement):
    yield from (("faults", fault) for fault in measurement.faults)
    yield from (("fast paths", f"{path}: {why}") for path, why in measurement.lost_paths.items())
    for split in measurement.splits:
        where = f"layers {split.layers}"
        if (excess := split.peak_bytes - split.planned_bytes) > 0:
            yield "memory", f"{where}: {excess / MIB:.0f} MiB over {split.planned_bytes // MIB}"
        steps = {f"{n} streams with {how}": counts for (n, how), counts in split.decoding.items()}
        for name, counts in steps.items():
            if counts.replays != 1:
                yield "replays", f"{where}, {name}: {counts.replays}"
            if counts.syncs != 1:
                yield "syncs", f"{where}, {name}: {counts.syncs}"
            kernels = _kernels_a_layer(split, counts)
            if measurement.fits_decoder and kernels > KERNELS_A_LAYER:
                yield "kernels", f"{where}, {name}: {kernels:g} a layer"
        for name, counts in (steps | split.others).items():
            if counts.module_loads:
                yield "late compiles", f"{where}, {name}: {counts.module_loads}"


def _kernels_a_layer(split, counts):
    """The embedding and the head are charged to the layers, so a full model has fewer."""
    return counts.replayed_kernels / len(split.layers)


def _span(figures):
    least, most = min(figures), max(figures)
    return str(most) if least == most else f"{least}-{most}"
