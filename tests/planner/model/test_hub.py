"""Reads models with the real huggingface_hub client from a fake Hub."""

import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants

from cake_planner.errors import CakeError
from cake_planner.model import weight_cache
from cake_planner.model.checkpoint import TOKENIZER_FILES, Checkpoint, TensorInfo, read_folder
from cake_planner.model.hub import read_hub, read_model, request_range, retrying, small_files
from tests.planner.hub import COMMIT, REPO, serving
from tests.planner.samples import write_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(write_model(tmp_path / "repo", shards=3), tmp_path, monkeypatch) as server:
        yield server


def refusal(*arguments):
    with pytest.raises(CakeError) as caught:
        read_model(*arguments)
    return caught.value


def test_only_headers_are_read_and_at_one_commit(hub):
    checkpoint = read_hub(REPO)
    assert (checkpoint.revision, checkpoint.tensors) == (COMMIT, read_folder(hub.folder).tensors)
    assert {read.revision for read in hub.reads} == {COMMIT}
    for tensor in checkpoint.tensors.values():
        assert max(read.end for read in hub.reads if read.name == tensor.file) <= tensor.start


def test_a_mirror_that_ignores_ranges(hub):
    hub.ranges = False
    assert read_hub(REPO).tensors == read_folder(hub.folder).tensors


@pytest.mark.parametrize("size", [0, 5000])
def test_a_truncated_shard(hub, size):
    shard = hub.folder / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:size])
    assert "cut short" in str(refusal(REPO))


def test_headers_are_read_once_and_serve_offline(hub, monkeypatch):
    online = read_hub(REPO, "refs/pr/1")
    hub.reads.clear()
    assert read_hub(REPO, "refs/pr/1") == online
    assert not hub.reads
    hub.listing = 503, {}
    assert read_hub(REPO, "refs/pr/1") == online
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_hub(REPO, "refs/pr/1") == read_hub(REPO, COMMIT) == online
    assert refusal(REPO).reason == refusal("acme/other").reason == "HubUnreachable"


def test_a_branch_that_moves_is_followed(hub):
    read_hub(REPO)
    hub.commit = "cd" * 20
    assert read_hub(REPO).revision == hub.commit
    hub.listing = 503, {}
    assert read_hub(REPO).revision == hub.commit


def test_offline_the_hub_clients_cache_is_enough(hub, monkeypatch):
    for file in hub.folder.iterdir():
        snapshot = huggingface_hub.hf_hub_download(REPO, file.name).removesuffix(f"/{file.name}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = read_hub(REPO)
    assert (checkpoint.revision, checkpoint.tensors) == (COMMIT, read_folder(hub.folder).tensors)
    assert str(small_files(REPO, COMMIT, ["tokenizer.json"])) == snapshot


def test_the_v1_cache_format_is_readable(hub, tmp_path):
    stored = tmp_path / "cache/models-v1/acme--tiny"
    tensor = {"file": "f", "dtype": "F16", "shape": [2], "start": 8, "end": 12}
    record = {"config": {"a": 1}, "tensors": {"t": tensor}, "revision": COMMIT}
    weight_cache.write(stored / "refs/v%2F1.txt", COMMIT.encode())
    weight_cache.write(stored / COMMIT / "checkpoint.json", json.dumps(record).encode())
    hub.listing = 503, {}
    tensors = {"t": TensorInfo("f", "F16", (2,), 8, 12)}
    assert read_hub(REPO, "v/1") == Checkpoint({"a": 1}, tensors, COMMIT)


def test_a_damaged_or_unwritable_cache_does_not_stop_a_plan(hub):
    online = read_hub(REPO)
    (weight_cache.folder(REPO, COMMIT) / "checkpoint.json").write_text('{"config"')
    assert read_hub(REPO, COMMIT) == weight_cache.load_metadata(REPO, COMMIT) == online
    shutil.rmtree(weight_cache.root())
    weight_cache.root().touch()
    assert read_hub(REPO) == online
    with pytest.raises(CakeError, match=r"cannot use the cache.*CAKE_CACHE"):
        small_files(REPO, COMMIT, [])


@pytest.mark.parametrize(
    ("answer", "reason", "hint"),
    [
        ((401, {"X-Error-Code": "RepoNotFound"}), "ModelNotFound", "spelling"),
        ((404, {"X-Error-Code": "RevisionNotFound"}), "ModelNotFound", "no such revision"),
        ((429, {}), "HubUnreachable", "429"),
        ((200, {}, b"<html>Sign in</html>"), "HubUnreachable", "not the Hub's"),
        ((200, {}, b'{"id": "a", "sha": "../b"}'), "HubUnreachable", "no commit"),
    ],
)
def test_refusals(hub, answer, reason, hint):
    hub.listing = answer
    error = refusal(REPO)
    assert error.reason == reason
    assert hint in str(error)


@pytest.mark.parametrize(
    ("headers", "wanted"),
    [
        ({"Retry-After": "120"}, [120, 120]),
        ({"ratelimit": '"resolvers";r=0;t=281', "Retry-After": "3"}, [281, 281]),
        ({"Retry-After": "86400"}, []),
        ({"RateLimit": '"resolvers";r=10;t=281', "Retry-After": "-1"}, [0.01, 0.02]),
    ],
)
def test_retries_honour_retry_after_up_to_a_limit(hub, headers, wanted):
    def attempt():
        with request_range(REPO, COMMIT, "config.json", 0, 1):
            pass

    hub.file_error, pauses = (429, headers), []
    with pytest.raises(CakeError, match="HTTP 429") as caught:
        retrying(attempt, pauses.append)
    assert (pauses, caught.value.reason) == (wanted, "HubUnreachable")


def test_a_gated_model(hub):
    hub.file_error = 403, {"X-Error-Code": "GatedRepo"}
    assert refusal(REPO).reason == "ModelGated"


def test_a_403_is_retried_only_if_it_comes_from_the_cdn(hub):
    hub.file_error = 403, {}
    assert "check the spelling" in str(refusal(REPO))
    hub.file_error, hub.cdn = None, f"localhost:{hub.server_port}"
    hub.cdn_errors = [(403, {})] * 3
    error = refusal(REPO)
    assert (error.reason, hub.cdn_errors) == ("HubUnreachable", [])
    assert "CDN answers HTTP 403" in str(error) and "secret" not in str(error)
    hub.cdn_errors = [(403, {})] * 2
    assert read_hub(REPO).revision == COMMIT


@pytest.mark.parametrize("status", [402, 403, 429])
def test_the_download_limit_is_retried_and_named(hub, status):
    hub.cdn_errors = [(status, {"X-Error-Code": "EgressLimitReached"})] * 5
    assert "download limit (EgressLimitReached" in str(refusal(REPO))
    assert read_hub(REPO).revision == COMMIT


def test_files_cached_without_a_vocabulary_are_completed(hub):
    (hub.folder / "tekken.json").write_text("{}")
    small_files(REPO, COMMIT, ["generation_config.json"])
    assert (small_files(REPO, COMMIT, TOKENIZER_FILES) / "tekken.json").exists()


@pytest.mark.parametrize(
    ("name", "next_step"),
    [
        ("llama3.2:3b", "search=llama3.2 and name it as ORG/NAME:Q4_K_M"),
        ("hf.co/acme/tiny:Q4_K_M", "write acme/tiny:Q4_K_M"),
        ("https://huggingface.co/acme/tiny/tree/main", "write acme/tiny"),
        (
            "https://huggingface.co/acme/tiny/resolve/main/a.gguf?download=1",
            "write acme/tiny:a.gguf",
        ),
        ("s3://bucket/model", "download it"),
    ],
)
def test_another_tools_name_gets_the_next_step(hub, name, next_step):
    assert next_step in str(refusal(name))
    assert not hub.requests


def test_a_folder_never_goes_to_the_hub(hub, monkeypatch):
    monkeypatch.chdir(hub.folder.parent)
    assert read_model("repo").revision == read_model("repo", "main").revision == ""
    assert "no revisions" in str(refusal("repo", "v2"))
    assert "No such file" in str(refusal("./absent"))
    assert "GGUF" in str(refusal("model.gguf"))
    assert not hub.reads


def test_a_vision_models_folder_from_an_earlier_release_gets_its_processor(hub):
    config = json.loads((hub.folder / "config.json").read_text()) | {"vision_config": {}}
    (hub.folder / "config.json").write_text(json.dumps(config))
    for name in "tokenizer.json", "preprocessor_config.json":
        (hub.folder / name).write_text("{}")
    folder, listing = small_files(REPO, COMMIT, ["tokenizer.json"]), hub.listing
    hub.listing = 503, {}
    assert small_files(REPO, COMMIT, TOKENIZER_FILES) == folder
    hub.listing = listing
    assert (small_files(REPO, COMMIT, TOKENIZER_FILES) / "preprocessor_config.json").exists()


def test_a_vision_model_without_a_processor_is_not_downloaded_again(hub):
    (hub.folder / "config.json").write_text('{"vision_config": {}}')
    (hub.folder / "tokenizer.json").write_text("{}")
    folder = small_files(REPO, COMMIT, TOKENIZER_FILES)
    hub.reads.clear()
    assert small_files(REPO, COMMIT, TOKENIZER_FILES) == folder
    assert not hub.reads
