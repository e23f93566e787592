"""Random LoRA adapters for tiny models, and checks against peft that any backend can run.

`make_backend` takes a MetaModel, and so chooses the device, the dtype and the quantisation.
"""

import copy
import functools
from dataclasses import replace

import peft
import torch
from torch import nn

from cake_runtime.model.lora import LoraWeights
from cake_runtime.model.quantize import QUANTIZERS, dequantize
from tests.runtime import tiny

PROMPTS = tiny.random_prompts(40, 5, 33, 24)
NUMBERS = 1, 0, 2, 1
"""The adapter of each prompt."""
_ROUTERS = {"gate", "router"}


def servable(model):
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and ".layers." in name
        if not _ROUTERS.intersection(name.split("."))
    ]


def adapted(model, targets, rank, seed):
    """Returns a random adapter, and the model into which peft has merged it."""
    config = peft.LoraConfig(r=rank, lora_alpha=1.5 * rank, target_modules=targets)
    # A plain container has no config, by which peft would retarget or refuse some families.
    holder = nn.ModuleDict({"model": copy.deepcopy(model)})
    tuned, generator = peft.get_peft_model(holder, config), torch.Generator().manual_seed(seed)
    adapter = {}
    for name, module in holder["model"].named_modules():
        if isinstance(module, peft.tuners.lora.Linear):
            a, b = module.lora_A["default"].weight.data, module.lora_B["default"].weight.data
            a.normal_(0, 0.1, generator=generator)
            b.normal_(0, 0.3 / rank**0.5, generator=generator)
            adapter[name] = LoraWeights(a.clone(), b * module.scaling["default"])
    assert sorted(adapter) == sorted(targets)
    return adapter, tuned.merge_and_unload()["model"].requires_grad_(False)


def two_adapters(model):
    """One has every target. The other has another rank, and leaves out projections and a layer."""
    targets = servable(model)
    some = [name for index, name in enumerate(targets) if index % 3 and ".layers.1." not in name]
    (first, one), (second, other) = adapted(model, targets, 12, 1), adapted(model, some, 3, 2)
    return [first, second], [model, one, other]


def merged_logits(models, prompts=PROMPTS, numbers=NUMBERS):
    pairs = zip(prompts, numbers, strict=True)
    return torch.cat([tiny.reference_logits(models[n], [prompt]) for prompt, n in pairs])


@functools.cache
def case(family):
    """Returns a tiny model, two adapters, and the merged models' logits for `PROMPTS`."""
    model = tiny.tiny_model(family)
    adapters, models = two_adapters(model)
    return model, adapters, merged_logits(models)


def hold(stages, adapters):
    for stage, layers in stages:
        stage.hold([layers], tiny.BLOCKS, slots=tiny.STATE_SLOTS, adapters=adapters)
    return stages


def dequantised(model, quantization):
    """The float model that equals a dense one quantised at load."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            kind = quantization if ".layers." in name else "int8"
            weight.copy_(dequantize(kind, QUANTIZERS[kind](weight)))
    return model


class _Numbered:
    """A stage that gives each chunk the adapter of its prompt, whose index is the chunk's slot."""

    def __init__(self, stage, numbers):
        self._stage, self._numbers = stage, numbers

    def forward(self, layers, chunks, hidden):
        chunks = [replace(chunk, adapter=self._numbers[chunk.slot]) for chunk in chunks]
        return self._stage.forward(layers, chunks, hidden)


def logits(stages, chunk_tokens=13, prompts=PROMPTS, numbers=NUMBERS):
    numbered = [(_Numbered(stage, numbers), layers) for stage, layers in stages]
    return tiny.staged_logits(numbered, prompts, chunk_tokens)


def check_family(family, make_backend, atol=1e-4, chunk_tokens=(13,)):
    """Two adapters and the base share each batch. Chunks of 13 end with a single token."""
    model, adapters, wanted = case(family)
    stages = hold(tiny.stages_of(model, make_backend), adapters)
    for size in chunk_tokens:
        torch.testing.assert_close(logits(stages, size), wanted, atol=atol, rtol=0)
    return stages


def check_stages(stages, model, atol=2e-4):
    """`model` has the numbers that the stages hold, which may be quantised there."""
    adapters, models = two_adapters(model)
    found = logits(hold(stages, adapters))
    torch.testing.assert_close(found, merged_logits(models), atol=atol, rtol=0)
