import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from cake_planner.errors import CakeError
from cake_runtime.cli.client import ChatClient
from tests.runtime.api.pooling.pooling_rig import assert_close
from tests.runtime.cli.test_commands import cake, free_address, running, stages_of, wait_for
from tests.runtime.tiny_pooling import random_texts, save_embedder, save_reranker


@pytest.fixture
def embedder(tmp_path):
    save_embedder(tmp_path / "embedder", "bert")
    return str(tmp_path / "embedder")


def test_commands_for_text_say_what_the_model_does(embedder):
    assert "makes embeddings, and writes no text" in cake("run", embedder, "Hi").stderr
    assert "--temperature has no use" in cake("serve", embedder, "--temperature=1").stderr


@pytest.mark.external
def test_a_request_outlasts_a_killed_worker_and_a_drain(embedder):
    Path(embedder, "modules.json").unlink()
    api, texts = free_address(), random_texts(300, 310) * 40
    with (
        running("serve", embedder, "--cpu", "--api", api, "--drain-seconds=200") as server,
        openai.OpenAI(base_url=f"http://{api}/v1", api_key="none", max_retries=0) as client,
        ThreadPoolExecutor() as threads,
    ):
        wait_for(f"http://{api}/ready", server)
        assert "no modules.json" in wait_for(f"http://{api}/status", server)["notes"][0]
        with pytest.raises(CakeError, match="makes embeddings"):
            ChatClient(api, None).check()
        [worker] = stages_of(server)
        worker.suspend()
        reply = threads.submit(client.embeddings.create, model="any", input=texts)
        while not wait_for(f"http://{api}/status", server)["running"]:
            assert not reply.done()
        server.send_signal(signal.SIGTERM)
        worker.kill()
        vectors = [item.embedding for item in reply.result().data]
        assert server.wait(60) == 0
    assert_close(vectors, vectors[:2] * 40)


@pytest.mark.external
def test_several_models_share_a_port(embedder, tmp_path):
    save_reranker(reranker := tmp_path / "reranker", "bert")
    api = free_address()
    with (
        running("serve", embedder, reranker, "--cpu", "--api", api, "--temperature=1") as server,
        openai.OpenAI(base_url=f"http://{api}/v1", api_key="none", max_retries=0) as client,
    ):
        tags = wait_for(f"http://{api}/api/tags", server)["models"]
        assert [tag["task"] for tag in tags] == ["embed", "rerank"]
        body = {"model": str(reranker), "query": "w1", "documents": ["w2", "w3"]}
        assert len(client.post("/rerank", body=body, cast_to=object)["results"]) == 2
        assert len(client.embeddings.create(model=embedder, input="w1").data[0].embedding) == 64
