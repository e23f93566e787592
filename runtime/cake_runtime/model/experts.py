"""Loads the experts of a mixture (MoE) as matrices, one expert at a time and possibly quantised.

transformers stacks all experts in two parameters, whereas most checkpoints store them separately.
Plain torch multiplies one expert after another. The fast backends run a grouped matmul on a stack.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cake_runtime.model.decoder import Activation, Mlp
from cake_runtime.model.formats.linears import SelectedRows, StoredLinear, stored_linear
from cake_runtime.model.matrix import Matrix
from cake_runtime.model.tensor_parallel.weights import ShardedWeights
from cake_runtime.model.weights import MatrixSource, Weights

RunExperts = Callable[[Mlp, Tensor, Tensor, Tensor], Tensor]
"""Runs a stack of experts. It takes the stack, followed by the arguments of `Experts.forward`."""

_T = TypeVar("_T")
_GPT_OSS_ALPHA = 1.702
_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
_GATE_UP = "gate_up_proj"
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation("silu")),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), Activation("gelu_tanh")),
}


def activation_of(config: Any) -> Activation | None:
    """Returns the activation of the model's MLPs and experts, or None if no kernel has it."""
    if config.model_type == "gpt_oss":
        return Activation("silu", alpha=_GPT_OSS_ALPHA, limit=config.swiglu_limit, up_offset=1)
    if config.model_type == "nemotron_h":
        return Activation("relu2", gated=False) if config.mlp_hidden_act == "relu2" else None
    gemma = config.model_type.startswith("gemma")
    found = _ACTIVATIONS.get(config.hidden_activation if gemma else config.hidden_act)
    if found and config.model_type == "starcoder2":
        return Activation(found.function, gated=False)
    return found


def is_experts(path: str) -> bool:
    return path.rpartition(".")[2] == "experts"


def expert_tensors(stock: Any, name: str, weights: Weights) -> dict[str, tuple[int, ...]]:
    """Returns the names and shapes of the tensors that the checkpoint must have for this module."""
    count, hidden, width = stock.down_proj.shape
    if stock.is_transposed:
        hidden, width = width, hidden
    shapes = _own(stock, ((width, hidden), (width, hidden), (hidden, width)))
    if stacks := _stacks(stock, name, weights):
        tensors: dict[str, tuple[int, ...]] = {}
        for stack, (rows, columns) in zip(stacks, shapes, strict=True):
            rows *= stacks.count(stack)
            transposed = _is_transposed(stock, stack, weights)
            tensors[stack] = (count, columns, rows) if transposed else (count, rows, columns)
            if stock.has_bias:
                tensors[f"{stack}_bias"] = count, rows
        return tensors
    return {
        f"{linear}.weight": shape
        for index in range(stock.num_experts)
        for linear, shape in zip(_own(stock, _linears(name, index)), shapes, strict=True)
    }


def load_experts(
    stock: Any, name: str, weights: Weights, matrix: Callable[[MatrixSource], Matrix]
) -> Mlp:
    """Loads all experts into two stacked matrices."""
    activation = activation_of(stock.config)
    assert activation is not None
    up, down = _sources(stock, name, weights)
    width = down.columns
    return Mlp(matrix(up), matrix(down), activation, width, stock.num_experts)


class StackedExperts(nn.Module):
    """Replaces the experts of a stock layer with a backend's grouped matmul."""

    def __init__(self, mlp: Mlp, run: RunExperts) -> None:
        super().__init__()
        self.mlp, self._run = mlp, run

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        return self._run(self.mlp, hidden, chosen, shares)


class Experts(nn.Module):
    """Replaces the experts of a stock layer, and runs them one by one in plain torch."""

    def __init__(
        self, stock: Any, name: str, weights: Weights, matrix: Callable[[MatrixSource], Matrix]
    ) -> None:
        super().__init__()
        self._gate: Callable[[Tensor], Tensor] = (
            stock._apply_gate if stock.has_gate else stock.act_fn
        )
        self._interleaved = _interleaves(stock)
        up, down = _sources(stock, name, weights)
        self._experts = [
            (matrix(up.expert(index)), matrix(down.expert(index))) for index in range(up.experts)
        ]

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """`chosen` holds expert ids and `shares` their routing weights, each [tokens, top_k]."""
        experts, choices = chosen.flatten().sort(stable=True)
        active, counts = torch.stack(experts.unique_consecutive(return_counts=True)).tolist()
        inputs = hidden[choices // chosen.shape[1]].split(counts)
        outputs = hidden.new_empty(len(choices), hidden.shape[1])
        outputs[choices] = torch.cat(list(map(self._run, active, inputs)))
        mixed: Tensor = (outputs.unflatten(0, chosen.shape) * shares[..., None]).sum(1)
        return mixed.to(hidden.dtype)

    def _run(self, expert: int, inputs: Tensor) -> Tensor:
        gate_up, down = self._experts[expert]
        both = gate_up(inputs)
        if self._interleaved:
            both = torch.stack(both.chunk(2, -1), -1).flatten(-2)
        outputs: Tensor = down(self._gate(both))
        return outputs


def _stacks(stock: Any, name: str, weights: Weights) -> list[str]:
    """Names the tensors that hold all gates, all ups and all downs. Empty if experts are apart."""
    if weights.shape(f"{name}.up_proj") is not None:  # As in GGUF.
        return [f"{name}.{projection}" for projection in _own(stock, _PROJECTIONS)]
    if stock.has_bias or weights.shape(f"{name}.{_GATE_UP}") is not None:
        return [f"{name}.{projection}" for projection in (_GATE_UP, _GATE_UP, "down_proj")]
    return []


def _own(stock: Any, gate_up_down: Sequence[_T]) -> Sequence[_T]:
    """Leaves out the gate's item if the experts have no gate."""
    return gate_up_down[0 if stock.has_gate else 1 :]


def _is_transposed(stock: Any, stack: str, weights: Weights) -> bool:
    """Whether a stack is [experts, inputs, outputs]. Only fused float stacks may be."""
    name = stack.rpartition(".")[0]
    if weights.shape(f"{name}.up_proj") is not None or stored_linear(weights, stack):
        return False
    # Qwen3-VL is published transposed. Both stacks are compared, since one may be square.
    stored = ((weights.shape(f"{name}.{path}"), x.shape) for path, x in stock.named_parameters())
    return bool(stock.is_transposed) or all(found == x[:1] + x[:0:-1] for found, x in stored)


def _interleaves(stock: Any) -> bool:
    """Whether gate and up rows alternate in `gate_up_proj`."""
    return bool(stock.config.model_type == "gpt_oss")


def _linears(name: str, index: int) -> list[str]:
    """Returns the names of an expert's gate, up and down projections."""
    linears = ("w1", "w3", "w2") if ".block_sparse_moe." in name else _PROJECTIONS
    return [f"{name}.{index}.{linear}" for linear in linears]


def _sources(stock: Any, name: str, weights: Weights) -> tuple[MatrixSource, MatrixSource]:
    """Returns the gate-up stack, in which each expert's gate rows come first, and the down one."""
    experts = [_own(stock, _linears(name, index)) for index in range(stock.num_experts)]
    if stacks := _stacks(stock, name, weights):
        unstacked = _Unstacked(stock, weights, stacks, experts)
        weights = weights.over(unstacked) if isinstance(weights, ShardedWeights) else unstacked
    ups, downs = [up for own in experts for up in own[:-1]], [own[-1] for own in experts]
    return (
        MatrixSource(weights, *ups, bias=stock.has_bias, experts=len(experts)),
        MatrixSource(weights, *downs, bias=stock.has_bias, experts=len(experts)),
    )


class _Unstacked:
    """A `Weights` that presents stacked tensors as three linear layers for each expert."""

    def __init__(
        self, stock: Any, weights: Weights, stacks: list[str], experts: list[Sequence[str]]
    ) -> None:
        self._weights = weights
        self._stored = {stack: stored_linear(weights, stack) for stack in stacks}
        self._transposed = {stack: _is_transposed(stock, stack, weights) for stack in stacks}
        self._shapes = {}
        for stack, transposed in self._transposed.items():
            _, *shape = weights.shape(stack) or ()
            self._shapes[stack] = shape[::-1] if transposed else shape
        ranges = [range(self._shapes[stack][0]) for stack in stacks]
        if stacks[0] == stacks[1]:
            both, half = ranges[0], len(ranges[0]) // 2
            ranges[:2] = (
                (both[::2], both[1::2]) if _interleaves(stock) else (both[:half], both[half:])
            )
        self._places = {
            linear: (stack, expert, rows)
            for expert, linears in enumerate(experts)
            for linear, stack, rows in zip(linears, stacks, ranges, strict=True)
        }
        self._last_read = ("", 0), torch.empty(0)

    def shape(self, name: str) -> tuple[int, ...] | None:
        if name.rpartition(".")[0] not in self._places:
            return None
        stack, _, rows = self._place(name)
        return len(rows), self._shapes[stack][1]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        stack, expert, rows = self._place(name)
        key = stack if name.endswith(".weight") else f"{stack}_bias", expert
        if self._last_read[0] != key:
            tensor = self._weights.read(key[0], expert, expert + 1)[0]
            self._last_read = key, tensor.t().contiguous() if self._transposed[stack] else tensor
        return self._last_read[1][rows.start : rows.stop : rows.step][start:stop]

    def linear(self, name: str) -> StoredLinear | None:
        stack, expert, rows = self._place(name)
        first, stored = expert * self._shapes[stack][0], self._stored[stack]
        own = range(first + rows.start, first + rows.stop, rows.step)
        return stored and SelectedRows(stored, own)

    def _place(self, name: str) -> tuple[str, int, range]:
        """Returns the stack and the expert that hold a tensor, and its rows within that expert."""
        return self._places[name.rpartition(".")[0]]
