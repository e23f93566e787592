"""Chooses the runtime image for pods whose spec names none. Pure.

The status stores the choice, so that an operator with another default image restarts nothing.
"""

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.observed import Observed
from cake_operator.gateways.gateway import CakeGateway
from cake_operator.kube.kinds import UPGRADE_ANNOTATION, dig
from cake_operator.resources.pods import Image
from cake_planner.schema.status import RuntimeImageStatus


def choose(cluster: CakeCluster | CakeGateway, observed: Observed, default: Image) -> Image:
    """Keeps the recorded image, since a new one would restart the pods.

    The default is used if the user asks to upgrade, or if the recorded image has never served and
    is not starting.
    """
    status, recorded = cluster.parsed_status, _recorded(cluster)
    asked = dig(cluster.manifest, "metadata", "annotations", UPGRADE_ANNOTATION) == default.name
    has_served = status.runtime_image and status.runtime_image.served
    is_starting = observed.owned and status.phase != "Failed"
    return recorded if recorded and not asked and (has_served or is_starting) else default


def status_of(cluster: CakeCluster | CakeGateway, image: Image) -> RuntimeImageStatus | None:
    """The value of `status.runtimeImage`, or None if no pod uses the image."""
    if not cluster.uses_default_image:
        return None
    if image == _recorded(cluster):
        return cluster.parsed_status.runtime_image
    return RuntimeImageStatus(image.name, image.pull_policy)


def notes_on(cluster: CakeCluster | CakeGateway, image: Image, default: Image) -> list[str]:
    if image == default or not cluster.uses_default_image:
        return []
    kind = "cake" if isinstance(cluster, CakeCluster) else "cakegateway"
    return [
        f"the pods keep the image {image.name}; to restart them with the operator's present "
        f"default, run: kubectl annotate --overwrite --namespace {cluster.namespace} "
        f"{kind}/{cluster.name} {UPGRADE_ANNOTATION}={default.name}"
    ]


def _recorded(cluster: CakeCluster | CakeGateway) -> Image | None:
    recorded = cluster.parsed_status.runtime_image
    return Image(recorded.name, recorded.pull_policy) if recorded else None
