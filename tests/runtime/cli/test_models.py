import shutil

import pytest
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from typer.testing import CliRunner

from cake_planner.errors import CakeError
from cake_planner.model import weight_cache
from cake_planner.model.checkpoint import TOKENIZER_FILES
from cake_planner.model.hub import read_hub, small_files
from cake_runtime.__main__ import _commands
from cake_runtime.weights.source import CheckpointWeights
from tests.planner.hub import COMMIT, REPO, serving
from tests.planner.samples import TINY, write_model


def cake(*arguments, input=None):
    return CliRunner().invoke(_commands(), arguments, input, catch_exceptions=False).stdout


def listed():
    rows = (line.split(maxsplit=4) for line in cake("list").splitlines()[1:])
    return {(row[0], row[1]): row[4] for row in rows}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    folder = write_model(tmp_path / "model", shards=2)
    for name in ("tokenizer.json", "pytorch_model.bin", "modeling.py"):
        (folder / name).write_text("{}")
    with serving(folder, tmp_path, monkeypatch) as server:
        yield server


def test_a_pulled_model_is_read_offline(hub, monkeypatch):
    cake("pull", REPO)
    assert not {read.name for read in hub.reads} & {"pytorch_model.bin", "modeling.py"}
    shutil.rmtree(weight_cache.root())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert not CheckpointWeights(REPO, read_hub(REPO)).needs_cache(["model", "lm_head"])
    assert (small_files(REPO, COMMIT, TOKENIZER_FILES) / "tokenizer.json").exists()
    assert not hub.requests


def test_an_unsupported_model_is_not_pulled(hub):
    write_model(hub.folder, TINY | {"model_type": "t5"}, shards=2)
    with pytest.raises(CakeError, match="'t5' is not served"):
        cake("pull", REPO)
    assert not hub.take_bytes()


def test_list_shows_whether_a_model_is_complete(tmp_path):
    assert "No model is cached" in cake("list")
    weights = CheckpointWeights(REPO, read_hub(REPO))
    assert listed() == {(REPO, "cake"): "no weights"}
    weights.fetch(["model.layers.1"])
    assert listed() == {(REPO, "cake"): "partial"}
    weights.fetch(["model", "lm_head"])
    assert listed() == {(REPO, "cake"): "whole"}
    cake("rm", "--yes", REPO)
    cake("pull", REPO)
    assert listed() == {(REPO, "cake"): "no weights", (REPO, "hub"): "whole"}
    assert cake("list").splitlines()[2].split()[2:4] == ["0.4", "MiB"]
    next(tmp_path.glob("hub-cache/*/snapshots/*/model-1.safetensors")).unlink()
    assert listed()[REPO, "hub"] == "partial"


def stored_bytes(tmp_path):
    files = {f.resolve() for cache in ("cache", "hub-cache") for f in (tmp_path / cache).rglob("*")}
    return sum(file.stat().st_size for file in files if file.is_file())


@pytest.mark.parametrize("steps", ["serve pull", "part pull", "pull serve", "serve client pull"])
def test_pulling_and_serving_in_any_order_keep_one_copy(hub, tmp_path, monkeypatch, steps):
    files = [file.name for file in hub.folder.glob("*.safetensors")]
    size = sum((hub.folder / name).stat().st_size for name in files)
    weights = CheckpointWeights(REPO, read_hub(REPO))
    for step in steps.split():
        if step == "pull":
            cake("pull", REPO)
        elif step == "client":
            assert [hf_hub_download(REPO, name) for name in files]
        else:
            weights.fetch(["model", "lm_head"] if step == "serve" else ["model.layers.1"])
    assert size < stored_bytes(tmp_path) < 1.1 * size
    assert "client" in steps or hub.take_bytes() < 1.1 * size
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    CheckpointWeights(REPO, read_hub(REPO)).fetch(["model", "lm_head"])
    assert (small_files(REPO, COMMIT, TOKENIZER_FILES) / "tokenizer.json").exists()
    (tmp_path / "t.yml").write_text("a: {host: 'a:1', layers: [model.layers.0-3]}")
    cake("split", f"--model-path={REPO}", f"--topology={tmp_path}/t.yml", f"--output={tmp_path}")


def test_inspect_refuses_a_model_whose_tokenizer_the_master_cannot_load(hub, tmp_path):
    with pytest.raises(CakeError, match="cannot load the tokenizer"):
        cake("inspect", REPO, f"--report={tmp_path}/report")
    assert "InvalidModel" in (tmp_path / "report").read_text()
    (hub.folder / "tokenizer.json").unlink()
    with pytest.raises(CakeError, match="has no tokenizer"):
        cake("inspect", str(hub.folder))


def test_rm_asks_and_deletes_one_model_from_both_caches():
    for model in (REPO, f"{REPO}-2"):
        cake("pull", model)
    cake("rm", REPO, input="\n")
    assert len(listed()) == 4
    cake("rm", REPO, input="y\n")
    assert set(listed()) == {(f"{REPO}-2", "hub"), (f"{REPO}-2", "cake")}


def test_rm_frees_blobs_in_the_hub_caches_shared_store(tmp_path):
    cake("pull", REPO)
    weights = next(tmp_path.glob("hub-cache/*/snapshots/*/model-1.safetensors"))
    publish_blob_to_shared_store(
        blob_path=str(weights.resolve()),
        xet_hash="cd" * 32,
        cache_dir=constants.HF_HUB_CACHE,
        expected_size=weights.stat().st_size,
    )
    shared = weights.resolve()
    assert shared.name == "cd" * 32
    cake("rm", "--yes", REPO)
    assert not shared.exists()


def test_rm_never_deletes_a_users_folder(hub):
    weight_cache.root().mkdir(parents=True)
    (weight_cache.root() / "linked").symlink_to(hub.folder)
    for name in (str(hub.folder), "../../model", "..", "", "*"):
        with pytest.raises(CakeError, match="no cache holds"):
            cake("rm", "--yes", name)
    cake("rm", "--yes", "linked")
    assert not listed() and (hub.folder / "config.json").exists()


def test_a_hub_model_is_split_once_it_is_pulled(tmp_path):
    (tmp_path / "t.yml").write_text("a: {host: 'a:1', layers: [model.layers.1]}")
    split = "split", f"--model-path={REPO}", f"--topology={tmp_path}/t.yml", f"--output={tmp_path}"
    with pytest.raises(CakeError, match="run `cake pull"):
        cake(*split)
    cake("pull", REPO)
    assert "a-node: layers 1-1" in cake(*split)
