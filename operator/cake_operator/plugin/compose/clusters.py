"""Translates a Cake master service and its worker services into the spec of one CakeCluster."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from cake_operator.kube.kinds import Object
from cake_operator.plugin.compose.containers import (
    GPU_VARIABLE,
    resources,
    volume_source,
    without_empty,
)
from cake_operator.plugin.compose.project import ProjectService
from cake_operator.plugin.compose.secret_redactor import MARKER, Environment
from cake_operator.plugin.compose.service import Mount, whole_number
from cake_planner.errors import CakeError
from cake_planner.schema.spec import is_hub_id

_SWITCH = re.compile(
    "--(no-.*|cpu|eager|expert-offload|prefix-cache|(pipelined-)?speculation|discovery|strict"
    "|fill-memory|images|local-draft)"
)
_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
_MODEL_FLAGS = {"--model", "--revision", "--dtype"}
_MASTER_FLAGS = {"--quantization", "--context", "--concurrency", "--stages", "--api-key"}
# The operator connects and configures the pods itself, so these flags are dropped silently.
_MANAGED_FLAGS = {
    "--api",
    "--host",
    "--port",
    "--address",
    "--name",
    "--topology",
    "--cluster-key",
    "--device",
    "--cpu",
}
_MANAGED_FLAGS |= {"--discovery-timeout", "--min-workers", "--probe-address", "--no-discovery"}
_MANAGED_VARIABLES = {"CAKE_CLUSTER_KEY", "CAKE_API_KEY", "CAKE_API", "CAKE_DEVICE", "CAKE_CACHE"}
_MANAGED_VARIABLES |= {GPU_VARIABLE, "CUDA_VISIBLE_DEVICES", "CAKE_API_KEY_FILE"}


@dataclass(frozen=True)
class CakeService:
    """A Compose service that runs `cake`, with its parsed flags."""

    member: ProjectService
    is_master: bool
    flags: dict[str, str]
    gpus: int | str

    def setting(self, flag: str) -> str:
        return self.member.project.redactor.reveal(self.flags.get(flag, ""))

    def secret(self, flag: str, variable: str) -> str:
        return self.flags.get(flag) or self.member.environment.get(variable, "")

    def mount_of(self, flag: str) -> tuple[Mount, str] | None:
        """Returns the volume that holds the flag's path, and the path inside that volume."""
        service = self.member.service
        path = PurePosixPath(
            posixpath.normpath(posixpath.join(service.working_dir or "/", self.setting(flag)))
        )
        for folder in (path, *path.parents) if flag in self.flags else ():
            if mount := service.volumes.get(str(folder)):
                return mount, "/".join(path.relative_to(folder).parts)
        return None

    def ties(self) -> list[object]:
        """Returns the settings that a master shares with its workers, the most specific first."""
        topology = self.mount_of("--topology")
        return [
            topology and (topology[0].source, topology[1]),
            self.secret("--cluster-key", "CAKE_CLUSTER_KEY"),
            self.setting("--model"),
        ]


def as_cake_service(member: ProjectService, gpus: int | str) -> CakeService | None:
    words = member.service.words
    named = bool(words) and posixpath.basename(words[0]) == "cake"
    verb, *rest = words[named:] or [""]
    if verb not in ("master", "serve", "worker", "run"):
        return None
    flags, operands = {}, []
    while rest:
        flag, equals, value = rest.pop(0).partition("=")
        if not flag.startswith("-"):
            operands.append(flag + equals + value)
        else:
            flags[flag] = value if equals or _SWITCH.fullmatch(flag) or not rest else rest.pop(0)
    if not (
        named
        or re.search(r"(?<![a-z])cake(?![a-z])", member.service.image)
        or {"--topology", "--cluster-key"} & flags.keys()
        or "CAKE_CLUSTER_KEY" in member.environment
        or (verb == "master" and "--model" in flags)
    ):
        return None
    if verb == "run" and operands[1:]:
        return None  # `cake run` with a prompt answers it and exits, so it is a job.
    if operands:
        flags.setdefault("--model", operands[0])
    return CakeService(member, verb in ("master", "serve"), flags, gpus)


def master_of(worker: CakeService, masters: list[CakeService]) -> CakeService | None:
    matches = [[each for each in masters if worker.member.name in each.member.service.depends_on]]
    for index, setting in enumerate(worker.ties()):
        matches.append([each for each in masters if setting and each.ties()[index] == setting])
    return next((found[0] for found in (*matches, masters) if len(found) == 1), None)


def cluster_spec(master: CakeService, workers: list[CakeService]) -> Object:
    member = master.member
    for each in (master, *workers):
        _warn_about_dropped_settings(each, master)
    member.warn(
        "a CakeCluster runs the operator's image, and the operator chooses the cards, the layers "
        "and the key of the links; to pin layers, see placement.nodes"
    )
    numbers = {
        flag[2:]: whole_number(master.setting(flag), flag)
        for flag in ("--context", "--concurrency", "--stages")
        if flag in master.flags
    }
    stages = numbers.pop("stages", 0) + len(workers)
    on_cpu = any(not each.gpus or "--cpu" in each.flags for each in workers or [master])
    model = _model(master)
    return without_empty(
        model=model,
        **numbers,
        placement=without_empty(minStages=stages, allowCPU=on_cpu),
        api=without_empty(keySecretRef=_secret_reference(master, "--api-key", "CAKE_API_KEY")),
        master=_pod_settings([master], master, "tokenSecretRef" in model),
        worker=_pod_settings(workers or [master], master, "tokenSecretRef" in model),
    )


def _model(master: CakeService) -> Object:
    name, dtype = master.setting("--model"), master.setting("--dtype").lower()
    model = without_empty(
        dtype=_DTYPES.get(dtype, dtype), quantization=master.setting("--quantization").lower()
    )
    mounted = master.mount_of("--model")
    if is_hub_id(name) and not (mounted and _is_local(*mounted)):
        token = master.member.environment.get("HF_TOKEN", "")
        required = token[1:-1] in master.member.project.redactor.required
        return without_empty(
            id=name,
            revision=master.setting("--revision"),
            tokenSecretRef=required and _secret_reference(master, "", "HF_TOKEN"),
            **model,
        )
    source = mounted and volume_source(master.member, mounted[0])
    if not mounted or not source or "emptyDir" in source:
        raise CakeError("its --model is neither a Hub id nor a folder on a volume; give one")
    inside = posixpath.join(mounted[0].volume.subpath, mounted[1]).rstrip("/")
    return {"volume": source | without_empty(subPath=inside)} | model


def _is_local(mount: Mount, inside: str) -> bool:
    """Whether a name such as models/qwen is a path, although it looks like a Hub id."""
    return not inside or (mount.type == "bind" and posixpath.exists(f"{mount.source}/{inside}"))


def _secret_reference(cake: CakeService, flag: str, variable: str) -> Object | None:
    if not (value := cake.secret(flag, variable)):
        return None
    redactor = cake.member.project.redactor
    if not (marker := MARKER.fullmatch(value)):
        raise CakeError(f"a CakeCluster takes {variable} only from a Secret; leave out its --plain")
    return redactor.reference(marker[1])


def _pod_settings(services: list[CakeService], master: CakeService, has_token: bool) -> Object:
    first, *others = (each.member for each in services)
    # In a CakeCluster the workers download their own layers, so they need the master's Hub
    # settings.
    hub = {k: v for k, v in master.member.environment.items() if k in ("HF_TOKEN", "HF_ENDPOINT")}
    env = Environment(first.project.redactor)
    for name, value in (hub | first.environment).items():
        if name not in _MANAGED_VARIABLES and not (has_token and name == "HF_TOKEN"):
            env.add(name, value)
    for other in others:
        if (other.environment, resources(other)) != (first.environment, resources(first)):
            other.warn(f"every worker gets the environment and limits of {first.name}")
    return without_empty(env=env.as_list(), resources=resources(first))


def _warn_about_dropped_settings(cake: CakeService, master: CakeService) -> None:
    service = cake.member.service
    handled = _MANAGED_FLAGS | _MODEL_FLAGS | (_MASTER_FLAGS if cake is master else set())
    flags = sorted(cake.flags.keys() - handled)
    flags += sorted(
        flag
        for flag in _MODEL_FLAGS & cake.flags.keys()
        if cake.setting(flag) != master.setting(flag)
    )
    used = [found[0] for found in map(cake.mount_of, ("--model", "--topology")) if found]
    dropped = [flag if re.fullmatch(r"--?[a-z][a-z_-]*", flag) else "an argument" for flag in flags]
    dropped += [f"the volume at {at}" for at, mount in service.volumes.items() if mount not in used]
    dropped += [
        key for key in ("secrets", "configs", "user", "ipc", "shm_size") if getattr(service, key)
    ]
    dropped += sorted({"CAKE_CACHE", "CUDA_VISIBLE_DEVICES"} & cake.member.environment.keys())
    if dropped:
        cake.member.warn(f"not carried over: {', '.join(dropped)}")
