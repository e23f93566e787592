import shutil

import openai
import pytest
from safetensors.torch import load_file, save_file

from tests.runtime.cli.test_commands import HI, cake, free_address, running, wait_for


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give either --backend"),
        (["--backend", "a:1", "--routes", "file"], "give either --backend"),
        (["--backend", "ftp://a"], "--backend needs a URL"),
        (["--backend", "a:1", "--peer", "b:1"], "the same --peer-key"),
        (["--routes", "/no/such/file"], "cannot read --routes"),
    ],
)
def test_bad_options_are_explained(arguments, cause):
    result = cake("gateway", *arguments)
    assert result.returncode and result.stderr.startswith("error: ") and cause in result.stderr


def test_a_stream_outlives_its_master_only_on_the_same_weights(tiny_checkpoint, tmp_path):
    folder = tiny_checkpoint("qwen3")[1]
    copy, tuned = (shutil.copytree(folder, tmp_path / name) for name in ("copy", "tuned"))
    shard = max(tuned.glob("*.safetensors"))
    save_file({name: tensor + 1 for name, tensor in load_file(shard).items()}, shard)
    api, front = free_address(), free_address()
    client = openai.OpenAI(base_url=f"http://{front}/v1", api_key="key", max_retries=0)

    def serve(model):
        return running("serve", model, "--api", api, "--served-name=tiny", "--no-speculation")

    def stream():
        extra = {"ignore_eos": True}
        chunks = client.chat.completions.create(
            model="tiny", messages=HI, max_tokens=400, seed=1, stream=True, extra_body=extra
        )
        return (chunk.choices[0].delta.content or "" for chunk in chunks)

    with client, running("gateway", "--backend", api, "--api", front, "--api-key=key") as gateway:
        wait_for(f"http://{front}/health", gateway)
        with serve(folder):
            whole, pieces = "".join(stream()), stream()
            start = next(pieces)
        with serve(copy):
            assert start + "".join(pieces) == whole
            next(pieces := stream())
        with serve(tuned), pytest.raises(openai.APIError, match="differs in its weights"):
            "".join(pieces)
        gateway.terminate()
        assert gateway.wait(60) == 0
