"""The spec of a CakeGateway. Its fields and defaults are those of crds/cakegateways.yaml."""

import re
from typing import Annotated, Literal

from msgspec import Meta, field

from cake_planner.schema.spec import (
    ApiSpec,
    MasterSettings,
    SpecSection,
    TelemetrySpec,
    Text,
    require,
)

KIND = "CakeGateway"

_RESERVED_FLAGS = re.compile("--(routes|backend|drain-seconds|peer-key)(=|$)")


class LabelRequirement(SpecSection, frozen=True):
    key: Text
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require(
            bool(self.values) == self.operator.endswith("In"),
            "give values with In and NotIn, and none with Exists and DoesNotExist",
        )


class LabelSelector(SpecSection, frozen=True):
    match_labels: dict[str, str] = field(default_factory=dict)
    match_expressions: tuple[LabelRequirement, ...] = ()


class GatewaySpec(SpecSection, frozen=True):
    selector: LabelSelector = field(default_factory=LabelSelector)
    replicas: Annotated[int, Meta(ge=0, lt=2**31)] = 2
    api: ApiSpec = field(default_factory=ApiSpec)
    drain_timeout_seconds: Annotated[int, Meta(ge=0, le=86400)] = 600
    pod: MasterSettings = field(default_factory=MasterSettings)
    telemetry: TelemetrySpec | None = None

    def __post_init__(self) -> None:
        require(
            not any(map(_RESERVED_FLAGS.match, self.pod.args)),
            "pod.args has a flag that the operator sets; use selector or drainTimeoutSeconds",
        )
