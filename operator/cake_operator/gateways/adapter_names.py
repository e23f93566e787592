"""Decides which of a gateway's clusters an adapter's name leads to. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.kube.kinds import dig
from cake_planner.schema.status import AdapterStatus


@dataclass(frozen=True)
class AdapterNames:
    by_cluster: dict[str, tuple[str, ...]] = field(default_factory=dict)
    clashes: list[str] = field(default_factory=list)
    """A note for each adapter whose name leads elsewhere."""


def adapter_names(clusters: Sequence[CakeCluster]) -> AdapterNames:
    """A model's name wins over an adapter's, and an older cluster's adapter over a newer one's.

    Clusters that have the same adapter of the same model share its name, as they do the model's id.
    """
    models = {name: c.name for c in reversed(clusters) for name in (*c.aliases, c.name)}
    first: dict[str, tuple[str, object]] = {}
    names = AdapterNames()
    for cluster in sorted(clusters, key=_age):
        own = []
        for adapter in cluster.parsed_status.adapters:
            source = _source(cluster, adapter)
            holder, theirs = first.setdefault(adapter.name, (cluster.name, source))
            if adapter.name not in models and theirs == source:
                own.append(adapter.name)
                continue
            other = models.get(adapter.name) or f"another adapter, of {holder}"
            names.clashes.append(
                f"requests for {adapter.name} go to {other}, and not to the adapter of "
                f"{cluster.name}; rename that adapter"
            )
        names.by_cluster[cluster.name] = tuple(own)
    return names


def _age(cluster: CakeCluster) -> tuple[str, str]:
    return cluster.manifest["metadata"].get("creationTimestamp", ""), cluster.name


def _source(cluster: CakeCluster, adapter: AdapterStatus) -> object:
    model = (dig(cluster.manifest, "spec", "model", key) for key in ("id", "volume"))
    return *model, adapter.id, adapter.sub_path
