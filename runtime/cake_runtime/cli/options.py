"""Command-line options that several commands share."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cake_planner.errors import CakeError
from cake_planner.model.adapter_reader import adapter_weights, read_adapters
from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.memory import workload
from cake_planner.model.shape import model_shape
from cake_planner.model.vision import why_no_vision
from cake_runtime.api.cors import parse_origin
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.master.engine import FAILOVER_SECONDS, MAX_QUEUE
from cake_runtime.master.layout import ServingConfig
from cake_runtime.weights.adapters import ServedAdapter, unserved_beside

CLUSTER_KEY_VARIABLE = "CAKE_CLUSTER_KEY"
API_KEY_FILE_VARIABLE = "CAKE_API_KEY_FILE"
DRAIN_SECONDS = 25
"""Fits in Kubernetes' default termination grace period of 30 s."""
DISCOVERY_SECONDS = 10.0
MODEL_HELP = "A Hugging Face Hub id, ORG/NAME:VARIANT for GGUF, a model's folder, or a GGUF file."
DEVICE_HELP = (
    "The device: auto, cpu, cuda (every GPU), one GPU as cuda:N or N, or a list such as "
    "cuda:0,cuda:2."
)
CPU_HELP = "Run on the CPU. Overrides --device."
DTYPE_HELP = (
    "The compute dtype: auto, bfloat16 (bf16), float16 (f16) or float32 (f32). "
    "[default: the checkpoint's]"
)
TEMPERATURE_HELP = "The sampling temperature, from 0 (greedy) to 2."
TOP_P_HELP = "Sample from the likeliest tokens that add up to this probability."
TOP_K_HELP = "Sample from this many of the likeliest tokens. 0 means all."
REPEAT_PENALTY_HELP = "The repetition penalty. 1 turns it off."
REPEAT_LAST_N_HELP = "How many of the latest tokens the repetition penalty covers. [default: all]"
SEED_HELP = "The random seed, which makes sampling repeatable."
MAX_TOKENS_HELP = "The maximum number of tokens in a reply."

_SHORT_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}


def section(title: str) -> Callable[..., Any]:
    """A variant of typer's `Option` whose options --help lists under `title`."""

    def option(help: str, *flags: str, **settings: Any) -> Any:
        return Option(*flags, help=help, rich_help_panel=title, **settings)

    return option


_model = section("Model and devices")
_cluster = section("Cluster")
_serving = section("Serving")
_security = section("Security")
_sampling = section("Defaults for requests that do not set their own")


def _full_dtype_name(dtype: str | None) -> str | None:
    return dtype and _SHORT_DTYPES.get(dtype.lower(), dtype.lower())


def _key_option(variable: str, help: str, metavar: str = "KEY") -> Any:
    def check(key: str | None) -> str | None:
        # An empty Secret must not silently disable authentication. typer treats an empty variable
        # as unset, so the environment is read here.
        given = os.environ.get(variable) if key is None else key
        if given is not None and not (given.strip() and given.strip().isprintable()):
            raise CakeError(
                f"{variable}, or its option, is not a line of text; give a key or unset it"
            )
        return given and given.strip()

    return _security(help, envvar=variable, callback=check, metavar=metavar)


def _check_key_file(path: Path | None) -> Path | None:
    if path is None and API_KEY_FILE_VARIABLE in os.environ:  # As above: it is set, but empty.
        raise CakeError(f"{API_KEY_FILE_VARIABLE} is empty; name a file or unset it")
    return path


def _check_origins(origins: list[str] | None) -> list[str] | None:
    return [parse_origin(origin) for origin in origins] if origins else None


ClusterKey = Annotated[
    str | None,
    _key_option(
        CLUSTER_KEY_VARIABLE,
        "The secret that encrypts and authenticates the links between a master and its workers.",
    ),
]
ApiKey = Annotated[
    str | None, _key_option("CAKE_API_KEY", "The API key, which clients send as a bearer token.")
]
UiAuth = Annotated[
    str | None,
    _key_option("CAKE_UI_AUTH", "A login that the web page requires.", "USER:PASSWORD"),
]
ApiKeyFilePath = Annotated[
    Path | None,
    _security(
        "A file with one API key on each line. A change takes effect with the next request.",
        envvar=API_KEY_FILE_VARIABLE,
        callback=_check_key_file,
        metavar="FILE",
        readable=False,  # ApiKeyFile has the clearer error.
    ),
]
CorsOrigins = Annotated[
    list[str] | None,
    _security(
        "Let web pages of this origin, such as https://chat.example.com, call the API. "
        "Repeat it for several, or give '*' for all.",
        callback=_check_origins,
        metavar="ORIGIN",
    ),
]
BackendKey = Annotated[
    str | None, _key_option("CAKE_BACKEND_KEY", "The API key of the masters behind a gateway.")
]
PeerKey = Annotated[
    str | None, _key_option("CAKE_PEER_KEY", "The secret that a gateway's replicas share.")
]
WaitSeconds = Annotated[
    float, _serving("How long a request may wait for its model to start.", min=0, max=10**6)
]
IdleSeconds = Annotated[
    float | None,
    _serving(
        "Unload a model after this long without a request. The next request loads it again. "
        "[default: only when another model needs its memory]"
    ),
]
Model = Annotated[str, Option(help=MODEL_HELP)]
Revision = Annotated[
    str | None, Option(help="The model's branch, tag or commit on the Hub. [default: main]")
]
Api = Annotated[
    str,
    Option(
        envvar="CAKE_API",
        metavar="HOST:PORT",
        help="The address of the HTTP API.",
        is_eager=True,  # --host and --port are checked against it.
    ),
]
Dtype = Annotated[str | None, _model(DTYPE_HELP, callback=_full_dtype_name)]
Adapters = Annotated[
    list[str] | None,
    _model(
        "A LoRA adapter, which a request picks with NAME as its model. PATH is a folder, or a Hub "
        "id as ORG/NAME or ORG/NAME@REVISION. Repeat it for several.",
        metavar="NAME=PATH",
    ),
]
DrainSeconds = Annotated[
    int, _serving("How long running requests may continue after SIGTERM.", min=0, max=10**6)
]


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    """The options that both masters and workers take."""

    revision: Revision = None
    topology: Annotated[
        Path | None,
        _cluster("A file that lists the workers and their layers. A master reloads it on change."),
    ] = None
    cluster_key: ClusterKey = field(default=None, repr=False)
    device: Annotated[str, _model(DEVICE_HELP, envvar="CAKE_DEVICE")] = "auto"
    cpu: Annotated[bool, _model(CPU_HELP, "--cpu")] = False
    dtype: Dtype = None
    drain_seconds: DrainSeconds = DRAIN_SECONDS
    tensor_parallel: Annotated[
        int,
        _model(
            "Make each stage of this many equal GPUs, which compute every layer together.",
            min=1,
            max=64,
            metavar="N",
        ),
    ] = 1

    @property
    def chosen_device(self) -> str:
        return "cpu" if self.cpu else self.device


@dataclass(frozen=True, kw_only=True)
class MasterOptions:
    """The options that only a master takes."""

    stages: Annotated[
        int | None,
        _cluster(
            "The number of pipeline stages on this machine, one worker process each. "
            "[default: one per GPU that the model needs]",
            min=1,
        ),
    ] = None
    discovery_timeout: Annotated[
        float,
        _cluster("Seconds to search the LAN for workers with the cluster key.", min=0, max=10**6),
    ] = DISCOVERY_SECONDS
    min_workers: Annotated[
        int,
        _cluster(
            "Start as soon as discovery has found this many workers, and keep searching "
            "past the timeout until it has.",
            min=0,
        ),
    ] = 0
    served_name: Annotated[
        str | None, _serving("The model name that the API reports. [default: MODEL]")
    ] = None
    context: Annotated[
        int | None,
        _serving(
            "The context length: the most tokens in a prompt plus its reply. "
            "[default: as long as the KV cache and the model allow]"
        ),
    ] = None
    concurrency: Annotated[
        int | None,
        _serving(
            "How many requests the KV cache must hold at once, each of --context tokens, or of "
            "4096 without that. [default: 4]"
        ),
    ] = None
    quantization: Annotated[
        str | None, _model("Quantize the weights on load: none, int8 or int4. [default: none]")
    ] = None
    eager: Annotated[
        bool, _model("Run plain PyTorch, without custom kernels or CUDA graphs.", "--eager")
    ] = False
    prefix_cache: Annotated[
        bool, _serving("Reuse the KV cache across prompts that share a prefix.")
    ] = True
    speculation: Annotated[
        bool, _serving("Use n-gram speculative decoding. It does not change the output.")
    ] = True
    failover_seconds: Annotated[
        int,
        _cluster(
            "How long running requests wait for failover after a worker is lost.", min=0, max=10**6
        ),
    ] = FAILOVER_SECONDS
    max_queue: Annotated[
        int, _serving("How many requests may be queued. Further requests get HTTP 429.", min=1)
    ] = MAX_QUEUE
    api_key: ApiKey = field(default=None, repr=False)
    ui_auth: UiAuth = field(default=None, repr=False)
    api_key_file: ApiKeyFilePath = field(default=None, repr=False)
    kv_cache_dtype: Annotated[
        str | None, _model("Store the KV cache as auto (in --dtype) or int8. [default: auto]")
    ] = None
    kv_cache_tokens: Annotated[
        int | None,
        _serving(
            "The fewest tokens that the KV cache must hold; needs --context. "
            "[default: --context for each of --concurrency]"
        ),
    ] = None
    fill_memory: Annotated[
        bool | None,
        _serving(
            "Let the KV cache take all the memory that is left on an idle GPU. "
            "[default: only with one model, which generates text]"
        ),
    ] = None
    expert_offload: Annotated[
        bool,
        _model(
            "Keep the experts that a GPU has no room for in host memory, and run them on the CPU.",
            "--expert-offload",
        ),
    ] = False
    strict: Annotated[
        bool, _serving("Refuse a request with a parameter that would be ignored.", "--strict")
    ] = False
    cors_origin: CorsOrigins = None
    images: Annotated[
        bool, _model("Take images, if the model has a vision tower and there is room for it.")
    ] = True
    image_host: Annotated[
        list[str] | None,
        _security(
            "Fetch image URLs from this host, such as images.example.com. Repeat it for several. "
            "Without it, images must be data URLs.",
            metavar="HOST",
        ),
    ] = None
    adapter: Adapters = None
    draft: Annotated[
        str | None,
        _model(
            "A small model with the same vocabulary, which proposes tokens. It does not change "
            "the output.",
            metavar="MODEL",
        ),
    ] = None
    draft_revision: Annotated[
        str | None, _model("The draft model's branch, tag or commit on the Hub. [default: main]")
    ] = None
    pipelined_speculation: Annotated[
        bool, _serving("Send further draft tokens to idle stages before the last are verified.")
    ] = True
    local_draft: Annotated[
        bool,
        _cluster(
            "Run the draft model on this machine while the topology gives it no worker.",
            envvar="CAKE_LOCAL_DRAFT",
        ),
    ] = True

    def serving_config(
        self,
        checkpoint: Checkpoint,
        dtype: str | None,
        objective: str | None,
        min_stages: int,
        model: str = "",
    ) -> ServingConfig:
        """`model` is what `checkpoint` was read from."""
        shape, dtype = model_shape(checkpoint), dtype or "auto"
        quantization = (self.quantization or "none").lower()
        if self.kv_cache_tokens is not None and self.context is None:
            raise CakeError("--kv-cache-tokens needs --context; set that too")
        kv_cache = (self.kv_cache_dtype or "auto").lower(), self.kv_cache_tokens
        sizes = self.context, self.concurrency
        load = workload(shape, *sizes, dtype, quantization, *kv_cache, self.expert_offload)
        load = replace(load, images=self.images and bool(shape.vision))
        if shape.pooling and self.draft:
            raise CakeError("this model generates no text, so --draft has no use; leave it out")
        if min_stages > (layers := shape.layer_count):
            raise CakeError(f"the model has {layers} layers, so ask for at most {layers} stages")
        config = ServingConfig(shape, load, dtype == "auto", objective, min_stages, self.eager)
        # An embedder is usually served beside a chat model, and gains little from a large cache.
        fills_memory = not shape.pooling if self.fill_memory is None else self.fill_memory
        config = replace(config, any_context=self.context is None, fills_memory=fills_memory)
        if self.images:
            config = replace(config, without_images=why_no_vision(checkpoint))
        return self._with_adapters(config, model, checkpoint)

    def _with_adapters(self, config: ServingConfig, model: str, base: Checkpoint) -> ServingConfig:
        adapters = read_adapters(self.adapter or (), base)
        if (name := self.served_name or model) in (adapter.name for adapter in adapters):
            raise CakeError(f"an adapter has the model's name, {name}; rename it", "InvalidAdapter")
        return replace(
            config,
            workload=replace(config.workload, adapter_weights=adapter_weights(adapters, base)),
            adapters=tuple(ServedAdapter.of(each, config.workload.images) for each in adapters),
            # The operator sets the variable.
            aliases=(model, os.environ.get("CAKE_CLUSTER_NAME", "")),
            notes=tuple(unserved_beside(model, base, adapters) if model else ()),
        )


@dataclass(frozen=True)
class SamplingOptions(RequestDefaults):
    """The flags that set `RequestDefaults`."""

    temperature: Annotated[float | None, _sampling(TEMPERATURE_HELP)] = None
    top_p: Annotated[float | None, _sampling(TOP_P_HELP)] = None
    top_k: Annotated[int | None, _sampling(TOP_K_HELP)] = None
    repeat_penalty: Annotated[float | None, _sampling(REPEAT_PENALTY_HELP)] = None
    repeat_last_n: Annotated[int | None, _sampling(REPEAT_LAST_N_HELP)] = None
    seed: Annotated[int | None, _sampling(SEED_HELP)] = None
    sample_len: Annotated[int | None, _sampling(MAX_TOKENS_HELP, "--sample-len", "-n")] = None
    system_prompt: Annotated[
        str | None, _sampling("The system prompt for chats that have none.")
    ] = None
