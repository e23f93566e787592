"""Times a whole plan, from Node objects to stages: `python -m benchmarks.planning`."""

import random
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from cake_planner.inventory.occupancy import held_gpus
from cake_planner.placement.cluster import ClusterPlan, plan_cluster
from cake_planner.schema.spec import parse_spec
from tests.planner.samples import CARDS, LLAMA_1B, LLAMA_70B, gpu_pod, node, shape_of

SIZES = (100, 1000)
TARGET_SECONDS = 1
ROUNDS = 3
SHAPE, DRAFT = shape_of(LLAMA_70B), shape_of(LLAMA_1B)

Objects = list[dict[str, Any]]


def fleet(size: int) -> tuple[Objects, Objects]:
    """Returns nodes with 1 to 8 GPUs each, and pods that occupy about a third of the GPUs."""
    rng = random.Random(size)
    nodes, pods = [], []
    for number in range(size):
        name, card, count = f"node-{number}", rng.choice(CARDS), rng.choice((1, 2, 4, 8))
        nodes.append(node(name, card.product, card.mib, count))
        pods += [gpu_pod(f"{name}-{n}", name) for n in range(count) if rng.random() < 1 / 3]
    return nodes, pods


def planned(nodes: Objects, pods: Objects, previous: Objects, **spec: object) -> ClusterPlan:
    parsed = parse_spec({"model": {"id": "acme/70b"}} | spec)
    held, draft = held_gpus(pods, []), DRAFT if parsed.draft else None
    return plan_cluster(parsed, SHAPE, nodes, previous, name="chat", held=held, draft=draft)


def cases(nodes: Objects, pods: Objects) -> dict[str, Callable[[], ClusterPlan]]:
    from_scratch = partial(planned, nodes, pods, [])
    running = from_scratch(replicas=4).stages
    rest = [each for each in nodes if each["metadata"]["name"] != running[0]["node"]]
    return {
        "Afresh, `latency`": from_scratch,
        "Afresh, `throughput`": partial(from_scratch, placement={"objective": "throughput"}),
        "Afresh, 4 replicas": partial(from_scratch, replicas=4),
        "Afresh, with a draft model": partial(from_scratch, draft={"id": "acme/1b"}),
        "Afresh, `tensorParallel: 2`": partial(from_scratch, placement={"tensorParallel": 2}),
        "4 replicas that stay": partial(planned, nodes, pods, running, replicas=4),
        "4 replicas, one node lost": partial(planned, rest, pods, running, replicas=4),
    }


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    columns = [
        {name: min(seconds(work) for _ in range(ROUNDS)) for name, work in cases(*fleet(n)).items()}
        for n in SIZES
    ]
    print(f"| Plan | {' | '.join(f'{size:,} nodes' for size in SIZES)} |")
    print("|" + " --- |" * (len(SIZES) + 1))
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{column[name]:.3f} s' for column in columns)} |")
    if max(columns[-1].values()) >= TARGET_SECONDS:
        sys.exit(f"MISSED: a plan took {TARGET_SECONDS} s or more")


if __name__ == "__main__":
    main()
