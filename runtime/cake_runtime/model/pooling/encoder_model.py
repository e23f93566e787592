"""An encoder without its weights, and where its stock modules lie."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import AutoModelForSequenceClassification

from cake_planner.model.families import canonical_name
from cake_planner.model.kv_cache import KVCacheSpec
from cake_runtime.model.meta_model import EMBEDDING, NORM, MetaModel
from cake_runtime.model.pooling.attention import ATTENTION
from cake_runtime.model.weights import Weights


class EncoderModel(MetaModel):
    """Its skeleton is the family's sequence classifier, whose head an embedder leaves unused."""

    auto_class = AutoModelForSequenceClassification

    def __init__(self, config: dict[str, Any], layouts: Mapping[str, str] | None = None) -> None:
        # Chunks of the feed-forward would have to divide each batch's rows.
        super().__init__(config | {"chunk_size_feed_forward": 0}, layouts)
        self.config._attn_implementation = ATTENTION
        self.kv_caches = [KVCacheSpec()] * self.layer_count
        self._base: str = self.skeleton.base_model_prefix
        has_encoder = hasattr(self.skeleton.base_model, "encoder")
        self.layers_path = "encoder.layer" if has_encoder else "layers"
        """Where the layers lie in the model without its head."""

    def rotary(self) -> Any:
        stock = getattr(self.skeleton.base_model, "rotary_emb", None)
        return stock and type(stock)(self.config)

    def recurrent(self, index: int) -> None:
        return None

    def stock_path(self, part: str) -> str:
        own = {EMBEDDING: "embeddings", NORM: "final_norm"}.get(part)
        return f"{self._base}.{own or part.replace('model.layers', self.layers_path)}"

    def stored_name(self, part: str, path: str, weights: Weights) -> str:
        return str(canonical_name(f"{self.stock_path(part)}.{path}"))

    def score_modules(self) -> dict[str, nn.Module]:
        pooler = getattr(self.skeleton.base_model, "pooler", None)
        children = {path: m for path, m in self.skeleton.named_children() if path != self._base}
        return ({"pooler": pooler} if pooler else {}) | children
