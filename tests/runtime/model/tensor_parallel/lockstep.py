"""Ranks as threads that run one at a time, for backends and rank counts without real processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from cake_planner.layers import LayerRange
from cake_runtime.model.meta_model import MetaModel
from cake_runtime.model.stage import Stage
from cake_runtime.model.tensor_parallel.group import Group
from tests.runtime import tiny


class ThreadGroup(Group):
    """Triton's interpreter has global state, so a rank holds `turn` except while it waits."""

    def __init__(self, ranks):
        self.turn, self._parts = threading.Lock(), []
        self.barrier = threading.Barrier(ranks, self._add_up, timeout=120)

    def _add_up(self):
        total = torch.stack(self._parts).sum(0)
        while self._parts:
            self._parts.pop().copy_(total)

    def _sum_in_place(self, tensor):
        self._parts.append(tensor)
        self.turn.release()
        try:
            self.barrier.wait()
        finally:
            self.turn.acquire()


class Ranks:
    """Acts as one stage. `make_backend` takes a rank's MetaModel."""

    def __init__(self, ranks, meta_model, weights, make_backend, layers):
        self._group, self.stages = ThreadGroup(ranks), []
        for rank in range(ranks):
            backend = make_backend(meta_model.for_rank(rank, ranks))
            backend.group = self._group
            self.stages.append(Stage(backend, weights))
            self.stages[-1].hold([layers], tiny.BLOCKS)

    def forward(self, layers, chunks, hidden):
        def run(stage):
            with self._group.turn:
                try:
                    own = hidden if stage is self.stages[0] else None
                    return stage.forward(layers, chunks, own)
                except BaseException:
                    self._group.barrier.abort()
                    raise

        with ThreadPoolExecutor(len(self.stages)) as pool:
            return next(iter([*pool.map(run, self.stages)]))


def sharded_stages(model, ranks, make_backend, split=("0", "1-3"), weights=None):
    meta_model, weights = MetaModel(model.config.to_dict()), weights or tiny.MemoryWeights(model)
    ranges = map(LayerRange.parse, split)
    return [(Ranks(ranks, meta_model, weights, make_backend, own), own) for own in ranges]
