"""The CUDA fast paths, and how they depend on each other. A GPU may support only some of them."""

import logging
from collections.abc import Collection
from enum import Enum

from cake_runtime.model.decoder_loader import fits_decoder
from cake_runtime.model.meta_model import MetaModel

log = logging.getLogger(__name__)

LORA = "Triton LoRA"
"""A fast path that depends on the assignment, and not on the model."""


class FastPath(Enum):
    """Listed so that each path comes after the paths that it needs."""

    ATTENTION = "Triton attention"
    PRODUCTS = "Triton products"
    EXPERTS = "grouped experts"
    RECURRENCE = "Triton recurrence"
    FUSED = "fused layers"
    GRAPHS = "CUDA graphs"

    @classmethod
    def _missing_(cls, value: object) -> "FastPath | None":
        # Release 0.1.0 gave PRODUCTS this value.
        return cls.PRODUCTS if value == "quantised products" else None

    @classmethod
    def of(cls, meta_model: MetaModel) -> list["FastPath"]:
        """Returns the paths that this model can use."""
        useful = {
            cls.EXPERTS: meta_model.experts() is not None,
            cls.RECURRENCE: any(map(meta_model.recurrent, range(meta_model.layer_count))),
            cls.FUSED: fits_decoder(meta_model),
        }
        return [path for path in cls if useful.get(path, True)]

    def lacks(self, meta_model: MetaModel, on: Collection["FastPath"]) -> list["FastPath"]:
        """Returns the paths that this path needs for this model but that are not in `on`."""
        without_syncs = FastPath.ATTENTION, FastPath.EXPERTS, FastPath.RECURRENCE
        needs = {
            FastPath.EXPERTS: (FastPath.PRODUCTS,),
            FastPath.FUSED: without_syncs,
            FastPath.GRAPHS: without_syncs,
        }.get(self, ())
        return [path for path in self.of(meta_model) if path in needs and path not in on]

    def applies(self, meta_model: MetaModel, quantization: str, on: Collection["FastPath"]) -> bool:
        return self in self.of(meta_model) and not self.lacks(meta_model, on)


def warn_without(what: str, cause: str) -> None:
    log.warning(
        "This worker runs without %s, so it is slower. The fast paths need triton, a C compiler, "
        "Python's headers and a GPU that Triton supports; --eager skips them. (%s)",
        what,
        cause,
    )
