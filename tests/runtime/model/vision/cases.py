"""Prompts with random images, and their logits from stages and from transformers' whole model."""

import hashlib
from dataclasses import dataclass, field

import numpy
import torch

from cake_planner.batching import blocks_for
from cake_planner.layers import LayerRange
from cake_planner.model.checkpoint import read_folder
from cake_planner.model.vision import VISION
from cake_runtime.batch import Chunk, ImageSpan
from cake_runtime.image_inputs import pack
from cake_runtime.model.stage import Stage
from cake_runtime.weights.source import CheckpointWeights
from cake_runtime.worker.open_checkpoint import OpenCheckpoint
from tests.runtime import tiny
from tests.runtime.tiny_vision import IMAGE_TOKEN, PATCH

SPLIT = "0-2", "3", "4"
LAYERS = 5
"""Qwen3-VL's first three layers take features."""
SCALE, OFFSET = numpy.float32([2 / 255]), numpy.float32([-1])
_BEFORE, _AFTER = 4, 5


def five_layers(family):
    """The changes to a tiny model that give each of the three stages a layer with attention."""
    kinds = {"gemma": "sliding", "qwen3_5": "linear"}
    for prefix, other in kinds.items():
        if family.startswith(prefix):
            types = [f"{kind}_attention" for kind in (other, "full", other, "full", "full")]
            types[3] = f"{other}_attention" if prefix == "gemma" else types[3]
            return {"num_hidden_layers": LAYERS, "layer_types": types}
    return {"num_hidden_layers": LAYERS}


def random_image(family, rows, columns, seed):
    """Returns the tower's arguments and the span's tokens. The size is in tokens, if it is free."""
    rng, tokens = numpy.random.default_rng(seed), [IMAGE_TOKEN] * (rows * columns)
    if family == "gemma3":
        shape, others, tokens = (1, 3, 40, 40), {}, [IMAGE_TOKEN] * 25
    elif family in ("idefics3", "smolvlm"):
        shape, others, tokens = (1, 1, 3, 24, 24), {}, [IMAGE_TOKEN] * 9
    elif family == "mistral3":
        size = [2 * PATCH * rows, 2 * PATCH * columns]
        shape, others = (1, 3, *size), {"image_sizes": [size]}
        tokens = ([IMAGE_TOKEN] * columns + [_BEFORE]) * rows
    elif family.startswith("qwen"):
        shape = 4 * rows * columns, 6 * PATCH**2
        others = {"image_grid_thw": [[1, 2 * rows, 2 * columns]]}
    else:
        side, patch = (3, PATCH) if family == "gemma4" else (1, 3 * PATCH)
        grid = [[x, y] for y in range(side * rows) for x in range(side * columns)]
        grid += [[-1, -1]] * (40 * side**2 - len(grid))
        shape, others = (1, len(grid), 3 * patch**2), {"image_position_ids": [grid]}
    arguments = {name: numpy.array(value) for name, value in others.items()}
    return arguments | {"pixel_values": rng.integers(256, size=shape, dtype=numpy.uint8)}, tokens


def span_of(arguments, tokens, start=0, **options):
    data = pack(arguments, SCALE, OFFSET, numpy.array(tokens) == IMAGE_TOKEN)
    return ImageSpan(start, start + len(tokens), hashlib.sha256(data).digest(), data, **options)


@dataclass
class Prompt:
    tokens: list = field(default_factory=list)
    spans: list = field(default_factory=list)
    images: list = field(default_factory=list)

    def chunks(self, size, blocks, slot):
        """Cuts the prompt, but never within a bidirectional image."""
        start = 0
        while start < len(self.tokens):
            end = min(start + size, len(self.tokens))
            end = max([end, *(s.end for s in self.spans if s.bidirectional and s.start < end)])
            yield Chunk(
                self.tokens[start:end],
                start,
                blocks[: blocks_for(end)],
                samples=end - start,
                slot=slot,
                images=[span for span in self.spans if span.start < end and start < span.end],
                rope_shift=sum(span.rope_shift for span in self.spans if span.end <= start),
            )
            start = end


def prompt_of(family, *pieces):
    """A piece is a number of text tokens, or an image's rows, columns and seed."""
    prompt = Prompt()
    for piece in pieces:
        if isinstance(piece, int):
            prompt.tokens += [max(token, 10) for token in tiny.random_prompts(piece)[0]]
            continue
        arguments, tokens = random_image(family, *piece)
        columns = piece[1] if family.startswith("qwen") else 0
        options = {"columns": columns, "bidirectional": family.startswith("gemma")}
        prompt.spans.append(span_of(arguments, tokens, len(prompt.tokens) + 1, **options))
        prompt.images.append(arguments)
        prompt.tokens += [_BEFORE, *tokens, _AFTER]
    return prompt


def prompts_of(family):
    """Gemma's larger images are longer than its window. Two prompts share an image."""
    return [
        prompt_of(family, 9),
        prompt_of(family, 3, (5, 6, 0), 7, (4, 2, 1), 20),
        prompt_of(family, 40),
        prompt_of(family, (2, 3, 2), (1, 2, 3), (5, 6, 0), 4),
    ]


def open_model(folder):
    checkpoint = read_folder(folder)
    return OpenCheckpoint(checkpoint, CheckpointWeights(str(folder), checkpoint)), checkpoint.config


def stages_of(folder, make_backend, split=SPLIT):
    """Returns a loaded stage and its layers for each range. `make_backend` takes a MetaModel."""
    model, config = open_model(folder)
    stages = []
    for layers in map(LayerRange.parse, split):
        stage = Stage(make_backend(model.meta_model), model.tensors, config)
        stage.takes_images = True
        assert (VISION in stage.missing_parts([layers])) == (layers.first == 0)
        model.weights.fetch(stage.missing_parts([layers]))
        stage.hold([layers], tiny.BLOCKS, slots=tiny.STATE_SLOTS)
        stages.append((stage, layers))
    return stages


def staged_logits(stages, prompts, chunk_tokens):
    """Returns the logits at every position. The prompts share batches."""
    free = torch.randperm(tiny.BLOCKS, generator=torch.Generator().manual_seed(2)).tolist()
    waiting = [
        prompt.chunks(chunk_tokens, [free.pop() for _ in range(blocks_for(len(prompt.tokens)))], i)
        for i, prompt in enumerate(prompts)
    ]
    logits = [[] for _ in prompts]
    while chunks := [chunk for own in waiting if (chunk := next(own, None))]:
        output = None
        for stage, layers in stages:
            output = stage.forward(layers, chunks, output)
        pieces = output.float().cpu().clone().split([chunk.samples for chunk in chunks])
        for chunk, piece in zip(chunks, pieces, strict=True):
            logits[chunk.slot].append(piece)
    return torch.cat([piece for pieces in logits for piece in pieces])


def reference_logits(model, prompts):
    return torch.cat([model(**_inputs(model, p), use_cache=False).logits[0] for p in prompts])


def _inputs(model, prompt):
    family, tokens = model.config.model_type, torch.tensor([prompt.tokens])
    inputs = {"input_ids": tokens}
    if not prompt.images:
        return inputs
    for name in prompt.images[0]:
        tensors = [torch.from_numpy(image[name]) for image in prompt.images]
        if name == "pixel_values":
            tensors = [x * float(SCALE[0]) + float(OFFSET[0]) for x in tensors]
        if name == "pixel_values" and family == "mistral3":
            sides = [(0, 48 - x.shape[3], 0, 48 - x.shape[2]) for x in tensors]
            tensors = list(map(torch.nn.functional.pad, tensors, sides))
        inputs[name] = torch.cat(tensors, int(family in ("idefics3", "smolvlm")))
    types = (tokens == IMAGE_TOKEN).long()
    if family.startswith(("gemma", "qwen")):
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = types
    if family == "gemma4_unified":  # `forward` alone would make the full layers bidirectional too.
        embeddings = model.get_input_embeddings()(tokens)
        masks = model.create_masks_for_generate(model.config, embeddings, None, None, None, types)
        inputs["attention_mask"] = masks
    return inputs
