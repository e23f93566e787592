"""What a CakeCluster and a CakeGateway share: their identity, and the objects that they own."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from cake_operator.kube.drift import stamped
from cake_operator.kube.kinds import CLUSTER_LABEL, MANAGED, ROLE_LABEL, Kind, Object, name_of
from cake_operator.kube.version_skew import known_part


@dataclass(frozen=True)
class Owner:
    manifest: Object

    KIND: ClassVar[Kind]
    LABEL: ClassVar[str]
    """The label that has the resource's name on its objects and pods."""
    SPEC: ClassVar[type]

    @property
    def name(self) -> str:
        return name_of(self.manifest)

    @property
    def namespace(self) -> str:
        return str(self.manifest["metadata"]["namespace"])

    @property
    def uid(self) -> str:
        return str(self.manifest["metadata"]["uid"])

    @property
    def generation(self) -> int:
        return int(self.manifest["metadata"]["generation"])

    @property
    def reference(self) -> Object:
        kind = {"apiVersion": self.KIND.api_version, "kind": self.KIND.name}
        return kind | {"name": self.name, "uid": self.uid}

    @property
    def ignored_fields(self) -> list[str]:
        """The paths of the spec's fields that only a newer CRD has."""
        return self._known_part[1]

    def selector(self, role: str) -> dict[str, str]:
        return {self.LABEL: self.name, ROLE_LABEL: role}

    def own(
        self, kind: Kind, name: str, role: str, annotations: Mapping[str, str] = {}, **body: Object
    ) -> Object:
        """Builds an object with this resource's labels and owner reference."""
        metadata = {
            "name": name,
            "namespace": self.namespace,
            # The watches select objects that have the cluster label, even if it is empty.
            "labels": {CLUSTER_LABEL: ""} | self.selector(role) | MANAGED,
            "ownerReferences": [self.reference | {"controller": True}],
            **({"annotations": dict(annotations)} if annotations else {}),
        }
        head = {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata}
        return stamped(head | body)

    @cached_property
    def _known_part(self) -> tuple[Object, list[str]]:
        return known_part(self.manifest.get("spec", {}), self.SPEC)
