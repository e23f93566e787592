"""Pictures, and what transformers makes of a chat that holds them."""

import base64
import io
import json
import sys
from dataclasses import replace
from importlib import import_module
from unittest import mock

import numpy
import torch
import transformers
from PIL import Image
from transformers import AutoTokenizer

from cake_planner.model.hub import read_model
from cake_planner.model.memory import workload
from cake_runtime.api.text.tokenizer import Tokenizer
from tests.runtime.rig import OwnDevice


def noise(width, height, seed=0):
    shape = height, width, 3
    return Image.fromarray(numpy.random.default_rng(seed).integers(256, size=shape, dtype="uint8"))


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def base64_of(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def url_of(image):
    return f"data:image/png;base64,{base64_of(image)}"


def question(*parts, role="user"):
    """An OpenAI message of texts and pictures."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": url_of(part)}}
        for part in parts
    ]
    return {"role": role, "content": content}


def _without_torchvision(module):
    """These modules import torchvision, and use it only in what the tests do not call."""
    names = ["torchvision", "torchvision.transforms", "torchvision.transforms.v2"]
    sys.modules.update(dict.fromkeys(names, mock.MagicMock()))
    try:
        return import_module(f"transformers.models.{module}")
    finally:
        for name in names:
            del sys.modules[name]


def reference_processor(folder):
    """transformers' processor with its PIL back end, and without its parts for video and audio."""
    settings = json.loads((folder / "processor_config.json").read_text())
    name = settings.pop("processor_class").replace("Unified", "").replace("SmolVLM", "Idefics3")
    images = json.loads((folder / "preprocessor_config.json").read_text())["image_processor_type"]
    images = getattr(transformers, f"{images.replace('Unified', '')}Pil").from_pretrained(folder)
    if name == "PixtralProcessor":
        kind = _without_torchvision("pixtral.processing_pixtral").PixtralProcessor
    else:
        kind = getattr(transformers, name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": images}
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        processor = kind(**parts | {"tokenizer": tokenizer}, **settings)
    processor.boa_token = processor.eoa_token = "unused"
    return processor


def reference_inputs(folder, *parts):
    processor = reference_processor(folder)
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
    ]
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    images = [part for part in parts if not isinstance(part, str)]
    inputs = processor(
        text=[text], images=images or None, add_special_tokens=False, return_tensors="pt"
    )
    if images and "Unified" in (folder / "processor_config.json").read_text():
        _merge_patches(inputs)
    return inputs


def _merge_patches(inputs):
    """Does what the unified model's processor does after Gemma 4's, with its own functions."""
    own = _without_torchvision("gemma4_unified.image_processing_gemma4_unified")
    merged = []
    for patches, places in zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True):
        real = places[:, 0] >= 0
        pair = own.patches_merge(patches[None, real], places[None, real], int(real.sum()) // 9)
        merged.append(own.pad_along_first_dim(pair[0][0], pair[1][0], len(patches) // 9))
    inputs["pixel_values"], inputs["image_position_ids"] = map(
        torch.stack, zip(*merged, strict=True)
    )


def reference_text(model, folder, parts, count):
    inputs = reference_inputs(folder, *parts)
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    reply = output[0, inputs["input_ids"].shape[1] :]
    return AutoTokenizer.from_pretrained(folder).decode(reply, skip_special_tokens=True)


async def serve(rig, folder, split=None, images=True, context=1024, **master):
    split, folder = split or {"a": "0-2", "b": "3"}, str(folder)
    for name in split:
        await rig.start_worker(name, OwnDevice(folder, None, "cpu"))
    shape = rig.runners["a"].shape
    load = replace(workload(shape, context=context, dtype="float32"), images=images)
    tokenizer = Tokenizer(folder, read_model(folder))
    await rig.serve(split, shape=shape, tokenizer=tokenizer, load=load, **master)


async def text_of(client, messages, count=8):
    stream = await client.chat.completions.create(
        model="tested", messages=messages, max_tokens=count, temperature=0, stream=True
    )
    return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
