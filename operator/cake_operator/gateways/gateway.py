"""A CakeGateway as the API server stores it, with its typed spec and status."""

from dataclasses import dataclass
from functools import cached_property

import msgspec

from cake_operator.kube.kinds import GATEWAY, GATEWAY_LABEL, GatewayKey, dig
from cake_operator.kube.owner import Owner
from cake_operator.kube.selectors import selects
from cake_operator.kube.store import ObjectStore
from cake_planner.errors import CakeError
from cake_planner.schema.gateway_spec import GatewaySpec
from cake_planner.schema.spec import parse_as
from cake_planner.schema.status import CakeGatewayStatus, read_status

ROLE = "gateway"


@dataclass(frozen=True)
class CakeGateway(Owner):
    KIND = GATEWAY
    LABEL = GATEWAY_LABEL
    SPEC = GatewaySpec

    @property
    def key(self) -> GatewayKey:
        return GatewayKey(self.namespace, self.name)

    @cached_property
    def parsed_spec(self) -> GatewaySpec:
        """Raises a CakeError with the reason InvalidSpec if the parser refuses the spec."""
        return parse_as(GatewaySpec, self._known_part[0])

    @cached_property
    def parsed_status(self) -> CakeGatewayStatus:
        return read_status(self.manifest, CakeGatewayStatus)

    @property
    def uses_default_image(self) -> bool:
        return not dig(self.manifest, "spec", "pod", "image")

    def selects(self, cluster: Owner) -> bool:
        """A gateway whose spec is not valid selects nothing, so no cluster sleeps behind it."""
        try:
            selector = msgspec.to_builtins(self.parsed_spec.selector)
        except CakeError:
            return False
        labels = dig(cluster.manifest, "metadata", "labels", default={})
        return cluster.namespace == self.namespace and selects(selector, labels)


def gateways_in(store: ObjectStore, namespace: str) -> list[CakeGateway]:
    return list(map(CakeGateway, store.present(GATEWAY, namespace)))
