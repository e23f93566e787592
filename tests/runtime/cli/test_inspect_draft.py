import json
import shutil

import pytest
from typer.testing import CliRunner

from cake_planner.errors import CakeError
from cake_planner.model.shape import Inspection
from cake_runtime.__main__ import _commands


@pytest.fixture
def inspect(tiny_checkpoint, tmp_path):
    def run(*flags, **variables):
        arguments = "inspect", f"--report={tmp_path}/report", *flags, tiny_checkpoint("qwen3")[1]
        done = CliRunner().invoke(_commands(), arguments, env=variables, catch_exceptions=False)
        return json.loads(done.stdout)

    return run


def report_in(folder):
    return Inspection.decode((folder / "report").read_bytes())


def test_both_shapes_are_printed_and_reported(inspect, tiny_checkpoint, tmp_path):
    draft = tiny_checkpoint("llama")[1]
    shown = inspect("--draft", draft)
    assert (shown["family"], shown["draft"]["family"]) == ("qwen3", "llama")
    assert inspect(CAKE_DRAFT=draft) == shown
    assert report_in(tmp_path).draft.family == "llama"


def test_another_vocabulary_is_refused_with_a_token_that_differs(
    inspect, tiny_checkpoint, tmp_path
):
    other = shutil.copytree(tiny_checkpoint("llama")[1], tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokens = tokenizer["model"]["vocab"]
    tokens["a"], tokens["b"] = tokens["b"], tokens["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(CakeError):
        inspect("--draft", str(other))
    report = report_in(tmp_path)
    assert (report.reason, report.shape) == ("InvalidDraft", None)
    assert "2 tokens differ" in report.message and "'b' there but 'a' here" in report.message


def test_a_fault_of_the_draft_is_not_blamed_on_the_model(inspect, tmp_path):
    with pytest.raises(CakeError, match=r"^the draft model cannot be used: .*nothing"):
        inspect("--draft", str(tmp_path / "nothing"))
    assert report_in(tmp_path).reason == "ModelNotFound"
    with pytest.raises(CakeError, match="--draft-revision needs --draft"):
        inspect("--draft-revision=v2")
