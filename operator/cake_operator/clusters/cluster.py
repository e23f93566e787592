"""A CakeCluster as the API server stores it, with its typed spec and status."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import msgspec

from cake_operator.kube.kinds import CLUSTER, CLUSTER_LABEL, ClusterKey, Object, dig, digest
from cake_operator.kube.owner import Owner
from cake_planner.errors import CakeError
from cake_planner.schema.spec import ClusterSpec, parse_spec
from cake_planner.schema.status import ClusterStatus, read_status


class VerbatimSection(msgspec.Struct, frozen=True):
    image: str | None = None
    volume: Object | None = None
    tolerations: list[Object] = []


class VerbatimSpec(msgspec.Struct, frozen=True):
    """The few parts of the spec that are needed exactly as they are stored, valid or not.

    The typed spec cannot tell an explicit default from an absent field. A digest can, and a new
    digest restarts pods or inspects the model again.
    """

    model: VerbatimSection = VerbatimSection()
    placement: VerbatimSection = VerbatimSection()
    worker: VerbatimSection = VerbatimSection()
    master: VerbatimSection = VerbatimSection()


@dataclass(frozen=True)
class CakeCluster(Owner):
    """One version of the resource. Its spec and status are each parsed once, on first use."""

    KIND = CLUSTER
    LABEL = CLUSTER_LABEL
    SPEC = ClusterSpec

    @property
    def key(self) -> ClusterKey:
        return ClusterKey(self.namespace, self.name)

    @cached_property
    def parsed_spec(self) -> ClusterSpec:
        """Raises a CakeError with the reason InvalidSpec if the parser refuses the spec."""
        return parse_spec(self._known_part[0])

    @cached_property
    def verbatim_spec(self) -> VerbatimSpec:
        return msgspec.convert(self._known_part[0], VerbatimSpec)

    @cached_property
    def parsed_status(self) -> ClusterStatus:
        return read_status(self.manifest, ClusterStatus)

    @cached_property
    def placement_digest(self) -> str:
        """Changes with every edit of the placement that can change which plan is best."""
        placement = self._known_part[0].get("placement", {})
        return digest({k: v for k, v in placement.items() if k != "gracePeriodSeconds"})

    @cached_property
    def context_digest(self) -> str:
        """Changes with the settings that decide which context fits. Each replaces some pods."""
        spec, inspection = self.parsed_spec, self.parsed_status.inspection
        types = spec.model.dtype, spec.model.quantization, spec.model.kv_cache_dtype or "auto"
        sizes = spec.context, spec.concurrency, spec.placement.expert_offload
        # Each of these counts only if it is set, so that older clusters keep their digest.
        draft = [_without_tower(inspection.draft)] if spec.draft and inspection else []
        ranks = [spec.placement.ranks] * (spec.placement.ranks > 1)
        shape = inspection and _without_tower(inspection.shape)
        return digest([shape, types, sizes, *draft, *ranks])

    @property
    def aliases(self) -> tuple[str, ...]:
        """The model's other names in a request. They are known even if the spec is invalid."""
        spec = self.manifest["spec"]
        args = dig(spec, "master", "args", default=[])
        words = [word for a in args for word in (a.split("=", 1) if a.startswith("--") else [a])]
        served = [value for flag, value in pairwise(words) if flag == "--served-name"]
        names = dict.fromkeys([dig(spec, "model", "id"), *served[-1:]])
        return tuple(name for name in names if name and name != self.name)

    @property
    def idle_seconds(self) -> int | None:
        try:
            return self.parsed_spec.idle_seconds
        except CakeError:
            return None

    @property
    def uses_default_image(self) -> bool:
        spec = self.verbatim_spec  # The status reports the image even while the spec is invalid.
        return not (spec.worker.image and spec.master.image)

    @property
    def model_claim_name(self) -> str | None:
        """The PersistentVolumeClaim that holds the model, if a valid spec names one."""
        try:
            volume = self.parsed_spec.model.volume
        except CakeError:
            return None
        claim = volume.persistent_volume_claim if volume else None
        return claim.claim_name if claim else None


def _without_tower(shape: Object) -> Object:
    """A newer image's first report of a vision tower must not change the context."""
    return {key: value for key, value in shape.items() if key != "vision"}
