"""`--draft`, with real processes and tiny models."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from cake_planner.errors import CakeError
from cake_planner.model.hub import read_model
from cake_runtime.api.text.draft_vocabulary import check_draft_vocabulary
from cake_runtime.master.topology import TopologyFile
from tests.runtime.cli.test_commands import cake, free_address, running, stages_of
from tests.runtime.cli.test_local_workers import Server
from tests.runtime.discovery.lan import eventually
from tests.runtime.drafts import save_draft


@pytest.fixture(scope="module")
def folders(tiny_checkpoint, tmp_path_factory):
    model, folder = tiny_checkpoint("llama")
    return folder, save_draft(model, folder, tmp_path_factory.mktemp("draft"))


def draft_stage(server):
    draft = (server.fetch("/status") or {}).get("draft")
    return draft and draft["state"] == "ready" and draft["stages"][0]


def with_tokenizer(folder, target, change):
    shutil.copytree(folder, target)
    rules = json.loads((path := Path(target, "tokenizer.json")).read_text())
    change(rules)
    path.write_text(json.dumps(rules))
    return str(target)


def swap_two_words(rules):
    words = rules["model"]["vocab"]
    words["the"], words["and"] = words["and"], words["the"]


def test_a_killed_draft_comes_back_and_the_server_never_stops(folders):
    api = free_address()
    with running("serve", folders[0], "--cpu", "--draft", folders[1], "--api", api) as process:
        server = Server(process, api)
        eventually(lambda: draft_stage(server))
        text = server.answer()
        (draft,) = (child for child in stages_of(process) if "--name=draft" in child.cmdline())
        draft.kill()
        eventually(lambda: not draft_stage(server))
        assert server.fetch("/ready") and server.answer() == text
        eventually(lambda: draft_stage(server))
        children = stages_of(process)
    assert not psutil.wait_procs(children, 60)[1]


def test_the_worker_that_a_topology_names_gets_the_draft_from_the_master(folders, tmp_path):
    api, host, topology = free_address(), free_address(), tmp_path / "topology.yml"
    topology.write_text(f"w: {{host: '{host}', layers: [model.layers.0-3], draft: true}}")
    shared = "--model", folders[0], "--cpu", "--cluster-key=secret", "--topology", topology
    with (
        running("worker", *shared, "--name=w", "--address", host),
        running("master", *shared, "--draft", folders[1], "--api", api) as master,
    ):
        server = Server(master, api)
        assert eventually(lambda: draft_stage(server))["host"] == f"{host}/draft"
        assert server.answer() and not stages_of(master)


def test_only_one_worker_can_have_the_draft(tmp_path):
    entries = (f"w{n}: {{host: 'a:{n}', layers: [], draft: true}}\n" for n in (1, 2))
    (path := tmp_path / "topology.yml").write_text("".join(entries))
    with pytest.raises(CakeError, match="w1 and w2 both have `draft`"):
        TopologyFile(path, 4)


def test_another_vocabulary_is_refused_with_the_cause(folders, tmp_path):
    other = with_tokenizer(folders[1], tmp_path / "other", swap_two_words)
    result = cake("serve", folders[0], "--cpu", "--draft", other, "--api", free_address())
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "2 tokens differ, and token 397 is 'the' there but 'and' here" in result.stderr


def test_other_control_tokens_are_no_other_vocabulary(folders, tmp_path):
    def add_one(rules):
        rules["added_tokens"].append(rules["added_tokens"][0] | {"id": 49152, "content": "<x>"})

    other = with_tokenizer(folders[1], tmp_path / "other", add_one)
    assert (
        check_draft_vocabulary(folders[0], read_model(folders[0]), other, read_model(other)) is None
    )


@pytest.mark.parametrize(
    ("flag", "error"),
    [
        ("--draft=./missing", "cannot use the draft model"),
        ("--draft-revision=main", "--draft-revision needs --draft"),
    ],
)
def test_mistakes_get_one_line(folders, flag, error):
    result = cake("serve", folders[0], "--cpu", flag, "--api", free_address())
    assert result.returncode == 1 and error in result.stderr and "Traceback" not in result.stderr
