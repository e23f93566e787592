"""A checkpoint that a worker has opened, and the stage that runs it."""

from functools import cached_property

import torch

from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.families import text_config
from cake_planner.model.gguf.architectures import architecture_of
from cake_planner.model.parameters import parameters_of
from cake_planner.model.pooling import POOLING, dense_name, pooling_settings
from cake_planner.model.shape import model_shape
from cake_planner.model.vision import rope_sections
from cake_runtime.link.messages import Assignment
from cake_runtime.model.choose_backend import choose_backend
from cake_runtime.model.formats import open_weights
from cake_runtime.model.formats.gguf_weights import GgufWeights
from cake_runtime.model.meta_model import MetaModel
from cake_runtime.model.pooling.encoder_model import EncoderModel
from cake_runtime.model.pooling.head import HeadSpec
from cake_runtime.model.pooling.stage import EncoderStage, PoolingStage
from cake_runtime.model.stage import Stage
from cake_runtime.weights.source import CheckpointWeights


class OpenCheckpoint:
    """A checkpoint, and where its tensors come from."""

    def __init__(self, checkpoint: Checkpoint, weights: CheckpointWeights) -> None:
        self.config = text_config(checkpoint.config)
        self._whole_config = checkpoint.config
        self.versions = checkpoint.versions
        self._layouts = parameters_of(checkpoint).layouts
        self._pooling = model_shape(checkpoint).pooling if POOLING in self.config else None
        self.weights = weights
        gguf = architecture_of(self.config)
        self.tensors = (
            GgufWeights(weights, gguf, self.config) if gguf else open_weights(weights, self.config)
        )

    @cached_property
    def meta_model(self) -> MetaModel:
        if self._pooling and self._pooling.encoder:
            return EncoderModel(self.config, self._layouts)
        return MetaModel(self.config, self._layouts, rope_sections(self._whole_config))

    def open_stage(self, assign: Assignment, device: torch.device) -> Stage:
        workload = assign.workload
        backend = choose_backend(
            self.meta_model.with_kv_cache_dtype(workload.kv_cache_dtype),
            device,
            getattr(torch, workload.dtype),
            workload.quantization,
            assign.eager,
        )
        if (pooling := self._pooling) and (settings := pooling_settings(self.config)):
            dense = {dense_name(index): own.tanh for index, own in enumerate(settings.dense)}
            head = HeadSpec(pooling.mode, pooling.task == "rerank", pooling.head_parts, dense)
            return (EncoderStage if pooling.encoder else PoolingStage)(backend, self.tensors, head)
        return Stage(backend, self.tensors, self._whole_config)
