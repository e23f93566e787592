"""Importing less changes no result. Each side needs a fresh process, which runs this file."""

import gc
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cake_runtime import imports

UNUSED_BY_A_WORKER = ["torch._dynamo", "torch.distributed.tensor", "sympy"]


def run(*arguments):
    paths = os.pathsep.join(str(Path(path).resolve()) for path in sys.path)
    command = [sys.executable, "-P", __file__, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
    assert done.returncode == 0, done.stderr[-4000:].decode()
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    from tests.runtime import tiny

    root = tmp_path_factory.mktemp("families")
    for name in tiny.ALL_CONFIGS:
        tiny.tiny_model(name).save_pretrained(root / name)
    return root


def logits_digest(folder, eager):
    import torch

    from cake_planner.layers import LayerRange
    from cake_planner.model.checkpoint import read_folder
    from cake_runtime.batch import Chunk
    from cake_runtime.model.choose_backend import choose_backend
    from cake_runtime.model.stage import Stage
    from cake_runtime.weights.source import CheckpointWeights
    from cake_runtime.worker.runner import OpenCheckpoint

    checkpoint = read_folder(folder)
    model = OpenCheckpoint(checkpoint, CheckpointWeights(str(folder), checkpoint))
    backend = choose_backend(model.meta_model, torch.device("cpu"), torch.float32, "none", eager)
    stage, layers = Stage(backend, model.tensors), LayerRange(0, model.meta_model.layer_count - 1)
    model.weights.fetch(stage.missing_parts([layers]))
    gc.freeze()  # A load collects garbage, which would scan all of transformers each time.
    stage.hold([layers], 4)
    logits = stage.forward(layers, [Chunk(list(range(30)), 0, [0, 1], samples=30, slot=0)], None)
    return hashlib.sha256(logits.numpy().tobytes()).hexdigest()


def report_layers(root):
    logits_digest(root / "llama", eager=False)
    imported = [name for name in UNUSED_BY_A_WORKER if name in sys.modules]
    digests = {f.name: [logits_digest(f, eager) for eager in (False, True)] for f in root.iterdir()}

    import torch
    from transformers import masking_utils

    with masking_utils.TransformGetItemToIndex():
        assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
    return {"imported": imported, "results": digests}


def report_tokenizers(root):
    from cake_planner.model.checkpoint import read_folder
    from cake_runtime.api.text.tokenizer import Tokenizer

    def describe(folder):
        tokenizer = Tokenizer(str(folder), read_folder(folder))
        inner = tokenizer._tokenizer
        rules = hashlib.sha256(inner.backend_tokenizer.to_str().encode()).hexdigest()
        return type(inner).__name__, rules, tokenizer.prompt([{"role": "user", "content": "a"}], 99)

    results = {folder.name: describe(folder) for folder in root.iterdir()}
    return {"imported": ["torch"] * ("torch" in sys.modules), "results": results}


def report_library(root):
    from cake_planner.errors import CakeError
    from cake_runtime.cli.inspect import inspect

    with pytest.raises(CakeError, match="tokenizer"):
        inspect(str(root / "llama"))

    import transformers

    return {"torch": transformers.is_torch_available()}


def test_a_worker_computes_the_same_bits_without_torchs_compiler(families):
    lean, whole = run("layers", families, "lean"), run("layers", families, "whole")
    assert lean["results"] == whole["results"]
    assert (lean["imported"], whole["imported"]) == ([], UNUSED_BY_A_WORKER)


def test_a_master_builds_the_same_tokenizers_without_torch(families, tmp_path):
    from tokenizers import Tokenizer, models

    vocabulary = Tokenizer(models.BPE({"<unk>": 0, "a": 1, "b": 2, "ab": 3}, [("a", "b")]))
    for folder in shutil.copytree(families, tmp_path / "models").iterdir():
        vocabulary.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text("ab{{ messages[0].content }}")
    lean, whole = (run("tokenizers", tmp_path / "models", how) for how in ("lean", "whole"))
    assert lean["results"] == whole["results"]
    assert (lean["imported"], whole["imported"]) == ([], ["torch"])


def test_a_program_that_calls_a_command_keeps_all_of_transformers(families):
    assert run("library", families, "whole") == {"torch": True}


def test_a_lazy_module_gives_way_to_the_real_one(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    lazy = imports._LazyModule("colorsys", ONE_THIRD=0)
    with imports._replaced(sys.modules, colorsys=lazy):
        from colorsys import ONE_THIRD, TWO_THIRD

    assert (ONE_THIRD, TWO_THIRD) == (0, 2 / 3)
    assert sys.modules["colorsys"].ONE_THIRD == 1 / 3


def test_collections_resume_after_a_failed_import():
    with pytest.raises(ImportError), imports.long_lived():
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()


if __name__ == "__main__":
    _, kind, root, how = sys.argv
    if how == "lean":
        imports.allow_lean_imports()
        getattr(imports, f"import_transformers_for_{kind}")()
    print(json.dumps(globals()[f"report_{kind}"](Path(root))))
