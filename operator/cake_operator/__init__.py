"""The Kubernetes operator for CakeClusters, CakeGateways and CakeJobs, and `kubectl cake`."""

from cake_operator.compat import RENAMES

RENAMES.install()
