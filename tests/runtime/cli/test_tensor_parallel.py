"""`cake serve --tensor-parallel 2` with real processes, and the faults of its ranks."""

import os
import subprocess

import psutil
import pytest
from transformers import AutoTokenizer

from tests.runtime import tiny
from tests.runtime.cli.test_commands import CAKE, HI, free_address, running
from tests.runtime.cli.test_draft import draft_stage
from tests.runtime.cli.test_local_workers import Server, has_ended
from tests.runtime.discovery.lan import eventually

FAILING_BATCH = """
import os, sys

if "worker" in sys.argv or "cake_runtime.cli.rank" in sys.orig_argv:
    from cake_runtime.cli.standby import import_model_code
    from cake_runtime.imports import allow_lean_imports

    allow_lean_imports()  # As the process itself would, which halves each restart.
    import_model_code()
    from cake_runtime.model.stage import Stage
    from cake_runtime.worker.tensor_parallel import followers

    followers.SUSPENDED_POLLS = 3
    run = Stage.forward_batch

    def run_or_fail(stage, *arguments):
        rank = stage.backend.meta_model.shard.rank
        mark = os.path.join(os.path.dirname(__file__), f"fail-{rank}")
        if os.path.exists(mark):
            os.remove(mark)
            raise MemoryError
        return run(stage, *arguments)

    Stage.forward_batch = run_or_fail
"""


@pytest.fixture(scope="module")
def served(tiny_checkpoint):
    """A model's folder, and what transformers answers to `Server.answer`."""
    model, folder = tiny_checkpoint("llama")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    return folder, tokenizer.decode(tiny.greedy(model, prompt, 8)[0])


def test_a_request_outlasts_each_fault_of_a_rank(served, tmp_path):
    (folder, expected), api, log = served, free_address(), tmp_path / "log"
    (tmp_path / "sitecustomize.py").write_text(FAILING_BATCH)
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    command = [*CAKE, "serve", folder, "--cpu", "--tensor-parallel=2", f"--api={api}"]
    faults = {
        "rank 1 on cpu is suspended": psutil.Process.suspend,
        "rank 1 on cpu has exited (Killed)": psutil.Process.kill,
        "a batch has failed on rank 0: the device ran out": lambda _: (tmp_path / "fail-0").touch(),
        "Rank 1 has failed: the device ran out": lambda _: (tmp_path / "fail-1").touch(),
    }
    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, stderr=errors) as process,
    ):
        try:
            server = Server(process, api)
            assert server.answer() == expected
            for line, cause in faults.items():
                (rank,) = server.next_stage().children()
                cause(rank)
                assert server.answer() == expected
                assert has_ended(rank) and line in log.read_text()
            (rank,) = (stage := server.next_stage()).children()
            rank.suspend()
            stage.kill()
            eventually(lambda: has_ended(rank), 60)
        finally:
            process.kill()
    assert "Traceback" not in log.read_text()


def test_ranks_cards_and_a_draft_share_a_worker_and_end_with_it(served, tmp_path, monkeypatch):
    (folder, expected), api, host = served, free_address(), free_address()
    monkeypatch.setenv("CAKE_CACHE", str(tmp_path / "cache"))
    topology = tmp_path / "topology.yml"
    topology.write_text(f"w: {{host: '{host}', layers: [model.layers.0-3], draft: true}}")
    shared = "--cluster-key=secret", "--topology", topology
    models = "--model", folder, "--draft", folder
    cards = "--device=cpu,cpu,cpu,cpu", "--tensor-parallel=2"
    with (
        running("worker", *shared, *cards, "--name=w", "--address", host) as worker,
        running("master", *shared, *models, "--api", api) as master,
    ):
        server = Server(master, api)
        eventually(lambda: draft_stage(server))
        assert server.answer() == server.answer() == expected
        family = psutil.Process(worker.pid).children(recursive=True)
        assert len(family) == 4  # A card, a draft model, and a follower for each stage.
        assert not any("secret" in " ".join(process.cmdline()) for process in family)
        for process in family:
            process.suspend()
        worker.kill()
        eventually(lambda: all(map(has_ended, family)), 60)
