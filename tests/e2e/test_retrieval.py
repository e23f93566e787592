"""examples/gateway/retrieval.yaml, and then a new adapter. All goes through the gateway."""

import base64
import io
import json

import openai
import peft
import pytest
import torch
import yaml
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForImageTextToText, AutoTokenizer

from tests.e2e import answers, hub
from tests.e2e.test_gateway import pods_of
from tests.e2e.testbed import ROOT, eventually
from tests.e2e.traffic import steady_traffic, url_of

CHAT, GATEWAY = "assistant", "retrieval"
QUERY = "Why is the sky blue?"
TEXTS = [
    "Bread needs an hour to rise.",
    "Air scatters blue light more than red, so the sky is blue.",
]


@pytest.fixture(scope="module")
def url(namespace, manifest):
    gateway, *clusters = yaml.safe_load_all((ROOT / "examples/gateway/retrieval.yaml").read_text())
    gateway["spec"]["replicas"] = 1
    for cluster in clusters:
        cluster["spec"] |= {role: manifest["spec"][role] for role in ("master", "worker")}
        cluster["spec"]["model"]["dtype"] = "float32"
    placement = {"nodes": {"node-1": {"memory": "4Gi"}}}
    clusters[0]["spec"] |= {"context": 1024, "placement": placement, "rollout": {"surge": False}}
    namespace.apply({"apiVersion": "v1", "kind": "List", "items": [gateway, *clusters]})
    for cluster in clusters:
        namespace.ready(cluster["metadata"]["name"])

    def gateway_is_ready():
        assert namespace.get(f"cakegateway/{GATEWAY}")["status"].get("phase") == "Ready"

    eventually(gateway_is_ready)
    return url_of(namespace, GATEWAY)


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_the_embedder_matches_sentence_transformers_and_takes_no_gpu(namespace, client):
    vectors = [
        row.embedding for row in client.embeddings.create(model="embedder", input=TEXTS).data
    ]
    expected = SentenceTransformer(str(hub.snapshot(hub.EMBEDDER))).encode(TEXTS)
    torch.testing.assert_close(torch.tensor(vectors), torch.tensor(expected), atol=1e-4, rtol=0)
    status = namespace.ready("embedder")
    assert (status["task"], [stage["product"] for stage in status["stages"]]) == ("embed", ["CPU"])
    with pytest.raises(openai.BadRequestError, match="embed"):
        client.chat.completions.create(model="embedder", messages=answers.chat(QUERY, None))


def test_the_reranker_matches_sentence_transformers(client):
    body = {"model": "reranker", "query": QUERY, "documents": TEXTS}
    results = client.post("/rerank", body=body, cast_to=object)["results"]
    expected = CrossEncoder(str(hub.snapshot(hub.RERANKER))).predict([(QUERY, t) for t in TEXTS])
    assert [result["index"] for result in results] == [1, 0]
    assert [r["relevance_score"] for r in results] == pytest.approx(expected[::-1], abs=1e-3)


def test_the_chat_model_sees_an_image(namespace, client):
    status, file = namespace.ready(CHAT), io.BytesIO()
    assert status["images"] and status["stages"][0]["visionBytes"]
    Image.new("RGB", (400, 100), "red").save(file, "PNG")  # A wide image has few tiles.
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    question = {"type": "text", "text": "What color is this image?"}
    messages = answers.chat([{"type": "image_url", "image_url": image}, question], None)
    reply = client.chat.completions.create(
        model=CHAT, messages=messages, temperature=0, max_completion_tokens=12
    )
    assert "red" in reply.choices[0].message.content.lower()


def publish_adapter(repository, folder):
    """Puts a random adapter of the chat model on the Hub, and returns its answer to QUERY."""
    torch.manual_seed(0)
    base = hub.snapshot(hub.VISION)
    model = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    modules = r".*text_model.*\.(q|v|down)_proj"
    config = peft.LoraConfig(r=8, lora_alpha=4, target_modules=modules, init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.save_pretrained(folder)
    hub.FOLDERS[repository] = folder
    tokenizer = AutoTokenizer.from_pretrained(base)
    prompt = tokenizer(QUERY, return_tensors="pt")
    [tokens] = model.merge_and_unload().generate(**prompt, do_sample=False, max_new_tokens=12)
    prompt = prompt["input_ids"][0].tolist()
    return prompt, tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)


def test_an_adapter_is_added_without_a_new_worker_or_a_failed_request(
    namespace, url, client, tmp_path
):
    commit = "ada9" * 10
    prompt, expected = publish_adapter("example/random-lora", tmp_path / commit)

    def complete(model):
        reply = client.completions.create(model=model, prompt=prompt, temperature=0, max_tokens=12)
        return reply.choices[0].text

    def workers():
        names = [pod["metadata"]["name"] for pod in pods_of(namespace, "worker")]
        return {name: process for name, process in namespace.processes().items() if name in names}

    before, plain = workers(), complete(CHAT)
    with steady_traffic(url, model=CHAT):
        adapters = [{"name": "random", "id": "example/random-lora"}]
        patch = json.dumps({"spec": {"adapters": adapters}})
        namespace.kubectl("patch", "cakecluster", CHAT, "--type=merge", f"--patch={patch}")
        assert namespace.ready(CHAT)["adapters"][0]["commit"] == commit
    assert complete("random") == expected != plain == complete(CHAT)
    assert workers() == before and len(before) == 3
