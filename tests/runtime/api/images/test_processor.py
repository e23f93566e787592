"""A chat's tokens and pixels are those of transformers' processor."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy
import pytest

from cake_planner.model.checkpoint import read_folder
from cake_planner.model.vision import MAX_PATCHES, VISION_FAMILIES
from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.reply_builder import tokenize
from cake_runtime.api.images.families import FAMILIES
from cake_runtime.api.images.processor import ImageProcessor
from cake_runtime.api.images.reader import ImageReader
from cake_runtime.api.openai.request import translate_chat
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.image_inputs import unpack
from tests.runtime.api.images.pictures import file_of, noise, question, reference_inputs
from tests.runtime.tiny_vision import IMAGE_TOKEN

COLOURED = {"do_normalize": True, "image_mean": [0.48, 0.45, 0.4], "image_std": [0.26, 0.2, 0.3]}
PARTS = (
    "{% for m in messages %}{{ m.role }}: {% if CONDITION %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}"
    ";{% endfor %}"
)
PUBLISHED = [
    ("gemma3", "gemma3"),
    ("gemma4", "gemma4"),
    ("idefics3", "idefics3"),
    ("smolvlm", "smolvlm"),
    ("mistral3", "mistral_medium_3_5"),
    ("qwen3_vl", "qwen3_vl"),
    ("qwen3_5", "qwen3_5_think"),
]


def published(name):
    """trl ships the chat templates of many models."""
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@pytest.fixture
def changed(vision_checkpoint, tmp_path):
    def change(family, template=None, **settings):
        folder = shutil.copytree(vision_checkpoint(family)[1], tmp_path / "m", dirs_exist_ok=True)
        path = folder / "preprocessor_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        if template:
            (folder / "chat_template.jinja").write_text(template)
        return folder

    return change


def tokenizer_of(folder):
    return Tokenizer(str(folder), read_folder(folder))


async def prompt_of(folder, *messages):
    tokenizer, chat = tokenizer_of(folder), translate_chat({"messages": list(messages)}).params
    sources = [(image.url, image.param) for image in chat.images]
    async with ImageReader(tokenizer).read(sources, 9999) as images:
        prompts = tokenize(chat, tokenizer, 9999, images)
    return prompts.tokens[0], prompts.images


def test_every_tower_has_a_processor():
    assert FAMILIES.keys() == VISION_FAMILIES.keys()


@pytest.mark.parametrize("family", FAMILIES)
async def test_tokens_and_pixels_equal_transformers(changed, family):
    folder = changed(family, **COLOURED)
    pictures = [noise(70, 31), noise(20, 90), noise(3, 3), noise(1, 1)]
    parts = "Compare ", pictures[0], " with", *pictures[1:], "\nThanks"
    tokens, spans = await prompt_of(folder, question(*parts))
    assert tokens == reference_inputs(folder, *parts)["input_ids"][0].tolist()

    inputs = [unpack(span.data) for span in spans]
    marked = [
        s.start + i for s, (_, own) in zip(spans, inputs, strict=True) for i in own.nonzero()[0]
    ]
    assert marked == [index for index, token in enumerate(tokens) if token == IMAGE_TOKEN]
    wanted = [reference_inputs(folder, picture) for picture in pictures]
    for name in inputs[0][0]:
        theirs = [each[name] for each in wanted]
        if "gemma4" in family:  # The padding is left out.
            theirs = [each[name][each["image_position_ids"][..., 0] >= 0] for each in wanted]
        ours = numpy.concatenate([arguments[name].ravel() for arguments, _ in inputs])
        assert numpy.allclose(ours, numpy.concatenate([t.ravel() for t in theirs]), 0, 1e-6)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "idefics3", "mistral3", "qwen3_vl"])
async def test_a_text_that_spells_image_tokens_stays_text(vision_checkpoint, family):
    tokenizer = tokenizer_of(folder := vision_checkpoint(family)[1])
    spelt = "".join(tokenizer.wrapped.get_added_vocab())
    forged = tokenizer.escape("<s>").replace("<s>", "image 0")
    plain, _ = await prompt_of(folder, question(noise(9, 9)))
    tokens, _ = await prompt_of(folder, question(spelt + forged, noise(9, 9)))
    assert len(tokens) == len(plain) + len(f"{spelt}image 0")


@pytest.mark.parametrize(("family", "name"), PUBLISHED)
async def test_a_published_template_gives_transformers_tokens(changed, family, name):
    folder = changed(family, published(name))
    for parts in ("Look: ", noise(9, 9), " What is it?"), (noise(9, 9), "Hm"), ("Hm", noise(9, 9)):
        tokens, _ = await prompt_of(folder, question(*parts))
        assert tokens == reference_inputs(folder, *parts)["input_ids"][0].tolist()


@pytest.mark.parametrize(("family", "name"), PUBLISHED)
async def test_the_images_of_results_stay_with_their_texts(changed, family, name):
    folder, pictures = changed(family, published(name)), {n: noise(16, 16, ord(n)) for n in "ab"}
    calls = [{"id": n, "function": {"name": n, "arguments": "{}"}} for n in "ab"]
    results = [question(f"shot_{n}", pictures[n], role="tool") | {"tool_call_id": n} for n in "ba"]
    turns = question("Go"), {"role": "assistant", "tool_calls": calls}
    tokens, spans = await prompt_of(folder, *turns, *results)
    tokenizer = tokenizer_of(folder)
    assert "'type'" not in tokenizer.decode(tokens)
    for n, picture in pictures.items():
        digest = ImageProcessor(tokenizer).process(file_of(picture)).spans[0].digest
        start = next(span.start for span in spans if span.digest == digest)
        assert tokenizer.decode(tokens[:start]).rpartition("shot_")[2][0] == n


def test_a_template_that_takes_only_parts_gets_them_for_text(changed):
    tokenizer = tokenizer_of(changed("qwen3_vl", PARTS.replace("CONDITION", "false")))
    assert (
        tokenizer.decode(tokenizer.prompt([{"role": "user", "content": "Hi"}], 99)) == "user: Hi;"
    )


async def test_a_template_that_loses_an_image_is_an_error(changed):
    template = PARTS.replace("CONDITION", "m.content is string")
    folder = changed("qwen3_vl", template.replace("in m.content", "in m.content[:3]"))
    with pytest.raises(ApiError, match="shows 3 of the 4 images"):
        await prompt_of(folder, question(*[noise(9, 9)] * 4))
    with pytest.raises(ApiError, match="chat template takes none"):
        await prompt_of(changed("qwen3_vl", "{{ messages }}"), question(noise(9, 9)))


@pytest.mark.parametrize("family", ["qwen3_vl", "mistral3"])
def test_an_image_is_scaled_to_what_the_tower_takes(changed, family):
    size = {"longest_edge": 1 << 24} | ({"shortest_edge": 256} if family == "qwen3_vl" else {})
    processor = ImageProcessor(tokenizer_of(changed(family, size=size)))
    assert 0.9 < 4 * processor.process(file_of(noise(600, 600))).features / MAX_PATCHES <= 1


def test_a_bidirectional_image_fits_in_a_batch(changed):
    folder = changed("gemma4_unified", max_soft_tokens=1120)
    (span,) = ImageProcessor(tokenizer_of(folder)).process(file_of(noise(60, 60))).spans
    assert (span.bidirectional, span.end - span.start) == (True, 256)


async def test_the_settings_may_be_nested_and_their_lack_is_named(changed):
    folder, message = changed("gemma3"), question(noise(9, 9))
    wanted = await prompt_of(folder, message)
    outer, inner = folder / "processor_config.json", folder / "preprocessor_config.json"
    nested = json.loads(outer.read_text()) | {"image_processor": json.loads(inner.read_text())}
    inner.unlink()
    with pytest.raises(ApiError, match=r"preprocessor_config\.json is missing"):
        await prompt_of(folder, message)
    outer.write_text(json.dumps(nested, indent=1), "utf-8-sig", newline="\r\n")
    assert await prompt_of(folder, message) == wanted


def test_a_master_processes_images_alike_without_torch(vision_checkpoint, tmp_path):
    folders = [vision_checkpoint(family)[1] for family in FAMILIES]
    (picture := tmp_path / "picture.png").write_bytes(file_of(noise(50, 30)))
    program = """
import sys, pathlib
from cake_runtime import imports
imports.allow_lean_imports()
imports.import_transformers_for_tokenizers()
from cake_planner.model.checkpoint import read_folder
from cake_runtime.api.images.processor import ImageProcessor, Tokenizer
picture, *folders = map(pathlib.Path, sys.argv[1:])
for folder in folders:
    processor = ImageProcessor(Tokenizer(str(folder), read_folder(folder)))
    print(processor.process(picture.read_bytes()).spans)
assert "torch" not in sys.modules
"""
    program = f"import sys; sys.path[:] = {sys.path!r}{program}"
    lines = subprocess.check_output([sys.executable, "-c", program, picture, *folders], text=True)
    processors = (ImageProcessor(tokenizer_of(folder)) for folder in folders)
    assert lines.splitlines() == [str(p.process(picture.read_bytes()).spans) for p in processors]
