"""The messages of a link. A frame is one message in MessagePack, and nothing is pickled."""

import math
import sys
from array import array
from typing import Annotated, Literal, TypeVar

import msgspec

from cake_planner.batching import MAX_BATCH_TOKENS
from cake_planner.layers import LayerRange
from cake_planner.model.adapters import MAX_RANK
from cake_planner.model.checkpoint import ITEM_BYTES, TensorInfo
from cake_planner.model.memory import DTYPE_BYTES, Workload
from cake_planner.model.shape import ModelShape
from cake_planner.schema.spec import MAX_ADAPTERS
from cake_runtime.batch import NOT_FINITE, Chunk, PromptScores, StepResult, TokenLogprobs
from cake_runtime.bias import Bias

Epoch = tuple[int, int]
"""Identifies a route: a random id of the master's process, and a count of its routes.

Frames of any other epoch are dropped.
"""

MASTER = "(master)"
"""The master's name in traces. Plain "master" is the name of the stage on the master's host."""

PIECE_BYTES = 1 << 20
PIECE_WINDOW = 2
"""How many `RangeData` messages of one stream may be unacknowledged."""
MAX_CANCELLED = 256
MAX_REMEMBERED = 1024
"""How many requests a stage remembers for deltas. The chunks of any others are sent whole."""

T = TypeVar("T")

_Size = Annotated[int, msgspec.Meta(ge=0)]
_Width = Annotated[int, msgspec.Meta(gt=0, le=1 << 20)]
_Line = Annotated[str, msgspec.Meta(max_length=1000)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class BadFrame(ValueError):
    pass


class _Message(msgspec.Struct, frozen=True):
    """Tags and field names are the wire format, which other releases read. Never change one."""


class DeviceReport(msgspec.Struct, frozen=True):
    id: str
    """Workers that share a GPU, or a host's processors, report the same id."""
    kind: Literal["gpu", "cpu", "unified"]
    product: str
    memory_bytes: _Size
    available_bytes: _Size
    """The memory that weights, KV cache and activations may take."""
    bfloat16: bool = True
    backend: str = ""
    """Such as `CUDA 13.0`, or `CPU`."""
    hostname: str = ""
    os: str = ""
    max_batch_tokens: _Size = MAX_BATCH_TOKENS
    """The most tokens in one batch that the device's kernels take."""
    mps: bool = False
    """The worker is an MPS client, so `available_bytes` is its own share and not the whole GPU."""
    host_bytes: _Size = 0
    """The memory of a GPU's host that offloaded experts may take, for all its GPUs together."""
    ranks: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1
    """How many equal devices compute each layer together. The sizes are those of the one with the
    least free memory, and the id is the first one's."""


class WorkerReport(_Message, tag="Report", frozen=True):
    """The first message of a worker to its master."""

    name: str
    shape: ModelShape | None
    """None if the worker has no model of its own, and waits for a `ModelOffer`."""
    device: DeviceReport
    cards: Annotated[int, msgspec.Meta(ge=1, le=100)] = 1
    """The number of GPUs. Each after the first acts as a worker under the path prefix /N."""
    async_scheduling: bool = False
    """The worker resolves `Chunk.follows`. An older worker would run the placeholder token."""
    prefetch: bool = False
    """The worker knows `Assignment.prefetch`. An older worker would stop serving and load."""
    feature_level: _Size = 0
    process: _Line = ""
    """A random id, which tells a worker that has restarted from one whose link broke."""


class ModelOffer(_Message, tag="Offer", frozen=True):
    """The config and tensor table of the master's model, for a worker that has no model."""

    model: str
    """A Hub id, or the last part of a folder's path."""
    on_hub: bool
    revision: str
    """40 hex digits that change whenever the weights do. For a Hub model, this is the commit."""
    config: bytes
    """JSON, because MessagePack cannot hold every number that a config may have."""
    tensors: dict[str, TensorInfo]


class RangeRequest(_Message, tag="Want", frozen=True):
    """Opens a stream of the bytes from `start` up to `end` of a file of the offered model.

    An `AdapterLayer` of the assignment is a file too.
    """

    stream: int
    file: str
    start: _Size
    end: _Size


class RangeData(_Message, tag="Piece", frozen=True):
    stream: int
    start: _Size
    data: bytes
    checksum: int
    """CRC-32."""


class RangeAck(_Message, tag="More", frozen=True):
    """Acknowledges one `RangeData`, which lets the master send another."""

    stream: int


class RangeCancel(_Message, tag="Enough", frozen=True):
    """The worker ends a stream early."""

    stream: int


class RangeFailure(_Message, tag="Withheld", frozen=True):
    """The master ends a stream early."""

    stream: int
    reason: str
    message: str


class Hop(msgspec.Struct, frozen=True):
    layers: LayerRange
    next_host: str
    """Empty if the output goes to the master, either as tokens or as activations to relay."""


class RunLabels(msgspec.Struct, frozen=True):
    """The master's telemetry labels and span groups, for workers that have none of their own."""

    id: str
    user: str
    groups: list[str]


class SendStamp(msgspec.Struct, frozen=True):
    """Who sent a batch and when, by the sender's clock. Only traced batches carry one."""

    sender: str
    sent_ns: _Size


class LoraModule(msgspec.Struct, frozen=True, array_like=True):
    """An update to a linear module, whose A is [rank, columns] and B is [features, rank]."""

    name: _Line
    dtype: Literal["F32", "F16", "BF16"]
    rank: Annotated[int, msgspec.Meta(gt=0, le=MAX_RANK)]
    columns: _Width
    features: _Width
    scale: Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]

    @property
    def numbers(self) -> int:
        return self.rank * (self.columns + self.features)

    @property
    def size(self) -> int:
        return self.numbers * ITEM_BYTES[self.dtype]


class AdapterLayer(msgspec.Struct, frozen=True):
    """What one LoRA adapter adds to one layer. `weights/adapters.py` describes its bytes."""

    digest: _Line
    modules: Annotated[list[LoraModule], msgspec.Meta(min_length=1, max_length=64)]

    @property
    def size(self) -> int:
        return sum(module.size for module in self.modules)


class Assignment(_Message, tag="Assign", frozen=True):
    epoch: Epoch
    hops: list[Hop]
    workload: Workload
    blocks: _Size
    eager: bool
    run: RunLabels | None = None
    batch_tokens: _Size = MAX_BATCH_TOKENS
    identity: dict[str, str] = {}
    """The digests that the worker's weights must have. A master of release 0.1.0 sends none."""
    prefetch: bool = False
    """Only download these layers, and go on serving the present assignment meanwhile."""
    window_blocks: _Size = 0
    """The blocks of each windowed layer, or 0 if those layers use the same blocks as the others."""
    offloaded: list[int] = []
    """The layers whose experts stay in the host's memory, and run on its CPU."""
    adapters: Annotated[list[list[AdapterLayer]], msgspec.Meta(max_length=MAX_ADAPTERS)] = []
    """For each adapter, in the order that `Chunk.adapter` counts, its part in these layers."""

    def __post_init__(self) -> None:
        numbers = sum(m.numbers for own in self.adapters for layer in own for m in layer.modules)
        layers = (len(hop.layers) for hop in self.hops)
        if numbers and numbers > self.workload.adapter_weights * sum(layers):
            raise ValueError("its adapters are larger than the memory that is set aside for them")


class LoadProgress(_Message, tag="Progress", frozen=True):
    epoch: Epoch
    share: float
    message: str


class Loaded(_Message, tag="Loaded", frozen=True):
    """The worker has loaded its layers, and has connected to the workers that follow it."""

    epoch: Epoch
    lost_paths: Annotated[dict[_Line, _Line], msgspec.Meta(max_length=32)] = {}
    """Each fast path that suits the model but does not work on this device, with the cause."""
    identity: dict[_Line, _Line] = {}
    """The digests of the weights that it holds. A worker of release 0.1.0 sends none."""
    tower_failure: _Line = ""
    """Why it could not load the vision tower, and so serves only text."""


class Utilization(_Message, tag="Busy", frozen=True):
    """The fractions of the last second that the worker spent computing, and sending its output.

    It is sent when either fraction changes.
    """

    epoch: Epoch
    share: _Share
    link_share: _Share = 0.0


class AckRequest(_Message, tag="Confirm", frozen=True):
    """Asks for an `Ack`, either at once or when the next frame has arrived."""

    next_frame: bool


class Ack(_Message, tag="Receipt", frozen=True):
    pass


class Activations(msgspec.Struct, frozen=True):
    dtype: Literal["float32", "float16", "bfloat16"]
    shape: tuple[_Size, _Size]
    data: bytearray
    handle: bytes = b""
    """In place of `data`, between the processes of one worker: where the tensor is on its GPU."""

    def __post_init__(self) -> None:
        if len(self.data) != math.prod(self.shape) * DTYPE_BYTES[self.dtype] * (not self.handle):
            raise ValueError(f"{len(self.data)} bytes are not {self.shape} of {self.dtype}")


class Delta(msgspec.Struct, frozen=True):
    """A batch's chunks in the form of `link/deltas.py`."""

    number: _Size
    """It counts an epoch's deltas, because each builds on all before it."""
    chunks: bytes
    sampler: bytes
    """Only the last stage decodes this part."""
    forgotten: Annotated[list[int], msgspec.Meta(max_length=MAX_REMEMBERED)] = []
    """The requests that the stages need no longer remember."""


class Forward(_Message, tag="Forward", frozen=True):
    epoch: Epoch
    batch: int
    layer: int
    """The first layer that has yet to run."""
    chunks: list[Chunk]
    hidden: Activations | None = None
    stamp: SendStamp | None = None
    seconds: list[_Seconds] = []
    """How long each earlier stage took."""
    delta: Delta | None = None
    """In place of `chunks`, if every worker is at `FeatureLevel.SPECULATION`."""
    dropped: bool = False
    """There is nothing to compute, but every later stage still needs the delta."""
    images: dict[bytes, bytes] = {}
    """For the first stage alone: the data of the delta's images, by digest. It is empty for one
    that was also in the last frame with images."""


class Cancel(_Message, tag="Cancel", frozen=True):
    """The master no longer wants these batches. A stage drops those that it has not begun."""

    epoch: Epoch
    batches: Annotated[list[int], msgspec.Meta(max_length=MAX_CANCELLED)]


class Sampled(_Message, tag="Sampled", frozen=True):
    epoch: Epoch
    batch: int
    tokens: list[Annotated[int, msgspec.Meta(ge=NOT_FINITE, le=sys.maxunicode)]]
    scores: dict[int, TokenLogprobs] | None = None
    """Log-probabilities, by row."""
    stamp: SendStamp | None = None
    prompt_scores: dict[int, PromptScores] | None = None
    """The answers to `Chunk.scoring`, by chunk."""
    seconds: list[_Seconds] = []
    vectors: list[bytes] = []

    @classmethod
    def of(
        cls, batch: Forward, result: StepResult, stamp: SendStamp | None, seconds: list[float]
    ) -> "Sampled":
        scores, prompt_scores = result.logprobs or None, result.prompt_logprobs or None
        rest = stamp, prompt_scores, seconds, result.vectors
        return cls(batch.epoch, batch.batch, result.tokens, scores, *rest)


class BatchFailed(_Message, tag="BatchFailed", frozen=True):
    """One batch has failed, but the worker goes on serving."""

    epoch: Epoch
    batch: int
    message: str
    at_fault: _Size | None = None
    """The index of the one chunk that the failure is about."""


class WorkerFailure(_Message, tag="Failed", frozen=True):
    """The worker cannot serve its part of the route."""

    reason: str
    message: str
    prefetch: Epoch | None = None
    """If set, only the prefetch for this epoch has failed, and the worker goes on serving."""


BatchMessage = Forward | Cancel
"""What a `StageExecutor` takes."""
_Route = (
    WorkerReport
    | Assignment
    | LoadProgress
    | Loaded
    | Utilization
    | BatchMessage
    | Sampled
    | BatchFailed
    | WorkerFailure
)
Message = (
    _Route
    | ModelOffer
    | RangeRequest
    | RangeData
    | RangeAck
    | RangeCancel
    | RangeFailure
    | AckRequest
    | Ack
)


def _as_builtin(value: "Bias | array[int]") -> object:
    return value.as_dict() if isinstance(value, Bias) else array.tolist(value)


encode = msgspec.msgpack.Encoder(enc_hook=_as_builtin).encode
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def decode(frame: bytes) -> Message:
    return decode_with(_decoder, frame)


def decode_with(decoder: "msgspec.msgpack.Decoder[T]", frame: bytes) -> T:
    try:
        return decoder.decode(frame)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadFrame(f"a frame is malformed: {error}") from None
