"""Remembers which replicas have been sent each prefix, and routes by it."""

from collections.abc import Mapping, Sequence

from cake_runtime.gateway import balancer
from cake_runtime.gateway.peers import SharedCache

MAX_AFFINITY_BYTES = 4 << 20
"""About 8,000 prefixes, which is more than the KV caches behind a gateway hold."""
_MAX_REPLICAS = 16
"""The most that one prefix lists, since replicas come and go."""


def choose(
    cache: SharedCache, prefixes: Sequence[balancer.Prefix], loads: Mapping[str, int]
) -> str:
    """The longest prefix that any of these replicas has decides."""
    known = {prefix: (cache.read(prefix.key) or b"").decode().split() for prefix in prefixes}
    whole = prefixes[0]
    longest = next((prefix for prefix, urls in known.items() if loads.keys() & urls), whole)
    url = balancer.choose(loads, whole.key, known[longest], longest.slack)
    # A conversation's later turns are cached only at the replica that served it last.
    changed = {
        prefix.key: " ".join([url, *urls][: 1 if prefix is whole else _MAX_REPLICAS]).encode()
        for prefix, urls in known.items()
        if url not in urls
    }
    if changed:
        (cache.share if len(loads) > 1 else cache.write)(changed)
    return url
