"""Pod diagnostics: explains from pods, controllers and Events why a workload does not run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cake_operator.kube.kinds import (
    DIGEST_ANNOTATION,
    WORKLOAD_LABEL,
    Object,
    condition,
    condition_is_true,
    dig,
    name_of,
)
from cake_operator.resources.pods import CACHE_VOLUME
from cake_planner.errors import CakeError

TELLING_EVENTS = {
    "FailedAttachVolume": "VolumeFailed",
    "FailedMount": "VolumeFailed",
    "FailedCreatePodSandBox": "ContainerFailed",
    "FailedCreate": "PodRefused",
}
"""Maps the Events that are the only sign of a fault to the reason that the condition gets."""

PULL_FAULTS = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
START_FAULTS = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}
NO_SECRET = re.compile(r'secrets? "([^"]+)" not found')
NO_SECRET_KEY = re.compile(r"couldn't find key \S+ in Secret \S+")
NO_SECRET_VOLUME = re.compile(rf"{NO_SECRET.pattern}|non-existent secret key: \S+")
"""The kubelet's messages are the only sign of a missing Secret, since the operator reads none."""
ROOT_CAUSE = re.compile(r"^Root Cause .*?rank +: (\d+).*?exitcode +: (-?\d+)", re.M | re.S)
"""Matches the report at the end of a failed torchrun's log."""
RANK_ERROR = re.compile(r"(?:\[rank\d+\]: *)?(?:error: (.+)|([\w.]*(?:Error|Exception)(?::.+)?))")


@dataclass(frozen=True)
class WorkloadState:
    """The current state of a StatefulSet, Deployment or Job, judged by its newest pod."""

    controller: Object
    pods: Sequence[Object]
    events: Sequence[Object]

    @classmethod
    def of(
        cls, controller: Object, pods: Sequence[Object], events: Sequence[Object]
    ) -> "WorkloadState":
        name = name_of(controller)
        own = [pod for pod in pods if dig(pod, "metadata", "labels", WORKLOAD_LABEL) == name]
        return cls(controller, own, events)

    @property
    def pod(self) -> Object | None:
        """The newest pod of the current template. Pods of older templates are ignored."""
        current = self.current_pods
        return max(current, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)

    @property
    def current_pods(self) -> list[Object]:
        return [pod for pod in self.pods if self._is_current(pod) and not _is_leaving(pod)]

    @property
    def ready(self) -> bool:
        return condition_is_true(self.pod or {}, "Ready")

    @property
    def stuck_pods(self) -> list[Object]:
        """Unready pods of an older template, which a StatefulSet may wait on for ever."""
        generation = dig(self.controller, "status", "observedGeneration")
        if generation != self.controller["metadata"]["generation"]:
            return []  # The controller could still recreate a pod from the older template.
        return [
            pod
            for pod in self.pods
            if not (self._is_current(pod) or _is_leaving(pod) or condition_is_true(pod, "Ready"))
        ]

    @property
    def problem(self) -> CakeError | None:
        """The fault that keeps the workload from running, or None if it only needs more time."""
        if self.ready:
            return None
        if self.pod:
            return _pod_problem(self.pod) or self._warning(self.pod)
        if condition_is_true(self.controller, "ReplicaFailure"):
            message = condition(self.controller, "ReplicaFailure").get("message", "")
            return CakeError(f"{name_of(self.controller)}: {message}", "PodRefused")
        return None if self.pods else self._warning(self.controller)

    def _is_current(self, pod: Object) -> bool:
        where = ("metadata", "annotations", DIGEST_ANNOTATION)
        return bool(dig(pod, *where) == dig(self.controller, "spec", "template", *where))

    def _warning(self, item: Object) -> CakeError | None:
        if dig(item, "status", "podIP"):
            return None  # A pod with an address already has its volumes and its sandbox.
        uid = dig(item, "metadata", "uid")
        own = (event for event in self.events if dig(event, "involvedObject", "uid") == uid)
        event = max(own, key=lambda event: event.get("lastTimestamp") or "", default=None)
        if event is None:
            return None
        message = f"{name_of(item)}: {event.get('message', event['reason'])}"
        if missing := NO_SECRET_VOLUME.search(message):
            return _secret_not_found(name_of(item), missing[0])
        return CakeError(message, TELLING_EVENTS[event["reason"]])


def container_status(pod: Object) -> Object:
    """The status of the `cake` container, or of the cache's init container while that blocks it."""
    for status in dig(pod, "status", "initContainerStatuses", default=[]):
        if status["name"] == CACHE_VOLUME and not status["ready"]:
            return dict(status)
    statuses = dig(pod, "status", "containerStatuses", default=[])
    return next((status for status in statuses if status["name"] == "cake"), {})


def last_exit(pod: Object) -> Object:
    """The container's last terminated state, which is empty if it has never exited."""
    status = container_status(pod)
    ended: Object = dig(status, "state", "terminated") or dig(status, "lastState", "terminated")
    return ended or {}


def missing_secret(pod: Object) -> str | None:
    """The name of a missing Secret that keeps the pod from starting."""
    detail = dig(container_status(pod), "state", "waiting", "message", default="")
    match = NO_SECRET.fullmatch(detail)
    return match[1] if match else None


def _is_leaving(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def _pod_problem(pod: Object) -> CakeError | None:
    name = name_of(pod)
    scheduled = condition(pod, "PodScheduled")
    waiting = dig(container_status(pod), "state", "waiting", default={})
    ended = last_exit(pod)
    # The exit code would only show that the container was killed.
    if dig(pod, "status", "reason") == "Evicted":
        detail = dig(pod, "status", "message", default="the kubelet gave no cause")
        return CakeError(f"{name} was evicted: {detail.strip()}", "Evicted")
    if scheduled.get("reason") == "Unschedulable":
        return CakeError(f"{name} has no node: {scheduled.get('message', '')}", "Unschedulable")
    if waiting.get("reason") in PULL_FAULTS:
        image = container_status(pod)["image"]
        advice = "check its name and imagePullSecrets, or import it on the node"
        detail = waiting.get("message", waiting["reason"])
        return CakeError(f"{name} cannot pull {image}; {advice}: {detail}", "ImagePullFailed")
    if missing_secret(pod) or NO_SECRET_KEY.fullmatch(waiting.get("message", "")):
        return _secret_not_found(name, waiting["message"])
    if waiting.get("reason") in START_FAULTS:
        return CakeError(f"{name} cannot start: {waiting.get('message', '')}", "ContainerFailed")
    if ended.get("reason") == "OOMKilled":
        return CakeError(f"{name} ran out of memory; raise its memory limit", "OutOfMemory")
    if ended.get("exitCode"):
        detail = _last_error(ended.get("message", ""))
        return CakeError(f"{name} exited with code {ended['exitCode']}: {detail}", "Crashed")
    if dig(pod, "status", "phase") == "Failed":
        return CakeError(f"{name} failed: {dig(pod, 'status', 'message', default='')}", "Crashed")
    return None


def _secret_not_found(pod: str, detail: str) -> CakeError:
    advice = "create it in the cluster's namespace, or correct the spec"
    return CakeError(f"{pod} cannot start: {detail}; {advice}", "SecretNotFound")


def _last_error(log_tail: str) -> str:
    """The runtime's last `error:` line, which warnings may follow, or else the log's last line.

    torchrun ends with a report that names the failed rank but seldom gives its error.
    """
    lines = [line.strip() for line in log_tail.splitlines() if line.strip("=- \t")]
    if cause := ROOT_CAUSE.search(log_tail):
        found = (RANK_ERROR.fullmatch(line) for line in lines if "ChildFailedError" not in line)
        detail = ["see the pod's log", *(error[1] or error[2] for error in found if error)][-1]
        return f"rank {cause[1]} ended with code {cause[2]}: {detail}"
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return (errors or lines or ["it left no message"])[-1]
