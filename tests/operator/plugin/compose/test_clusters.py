import pytest
import typer

from cake_operator.plugin.compose import clusters
from cake_planner.errors import CakeError
from cake_runtime.__main__ import _commands

TWO_MODELS = """
services:
  small: {image: cake, command: serve org/small --cluster-key one}
  large: {image: cake, command: master --model=org/large --cluster-key two}
  a: {image: cake, gpus: all, command: run --cluster-key two}
  b: {image: cake, gpus: all, command: worker --cluster-key two}
  c: {image: cake, command: worker --cluster-key one}
  stray: {image: cake, gpus: all, command: worker --cluster-key three}
  other: {image: vllm, gpus: all, command: serve --model org/small}
"""


def test_a_master_and_its_workers_are_one_cluster(imported):
    text = """
    x-worker: &worker
      build: .
      gpus: all
      mem_limit: 4g
      command: worker --cluster-key hunter2
      environment: [NCCL_DEBUG=WARN]
    services:
      head:
        build: .
        entrypoint: cake master
        command: --model $MODEL --dtype BF16 --context 2048 --cluster-key hunter2
          --api-key hunter3 --ui-auth me:hunter4 --eager --top-k 4 --host 0.0.0.0 --port 9000
        environment: [HF_TOKEN]
      left: *worker
      right: *worker
    """
    result = imported(text, {"MODEL": "org/model", "HF_TOKEN": "hunter5"})
    assert result.specs == {
        "lab": {
            "model": {
                "id": "org/model",
                "dtype": "bfloat16",
                "tokenSecretRef": {"name": "lab-secrets", "key": "HF_TOKEN"},
            },
            "context": 2048,
            "placement": {"minStages": 2},
            "api": {"keySecretRef": {"name": "lab-secrets", "key": "api_key"}},
            "worker": {
                "env": [{"name": "NCCL_DEBUG", "value": "WARN"}],
                "resources": {"limits": {"memory": "4Gi"}},
            },
        }
    }
    assert "head: not carried over: --eager, --top-k, --ui-auth" in result.warnings
    assert "hunter" not in result.warnings


def test_workers_join_the_master_whose_key_they_have(imported):
    result = imported(TWO_MODELS)
    assert result.specs.keys() == {"small", "large", "other"}
    assert result.specs["small"]["placement"] == {"minStages": 1, "allowCPU": True}
    assert result.specs["large"]["placement"] == {"minStages": 2}
    assert result.specs["other"]["args"][0] == "serve"
    assert "stray: left out" in result.warnings


@pytest.mark.parametrize(
    ("mount", "volume"),
    [
        ("/srv/q:/models/q:ro", {"hostPath": {"path": "/srv/q"}}),
        ("store:/models", {"persistentVolumeClaim": {"claimName": "nas"}, "subPath": "q"}),
    ],
)
def test_a_model_on_a_volume(imported, mount, volume):
    text = f"""
    services:
      m: {{image: a, command: master --model /models/q, volumes: ["{mount}"]}}
    volumes: {{store: {{name: nas, external: true}}}}
    """
    assert imported(text).specs["lab"]["model"] == {"volume": volume}


def test_a_model_inside_the_image_is_refused(imported):
    with pytest.raises(CakeError, match="neither a Hub id nor a folder on a volume"):
        imported("services: {m: {image: cake, command: master --model /q}}")


@pytest.mark.parametrize("command", ["serve", "master", "worker", "run"])
def test_no_switch_of_cake_is_taken_to_have_a_value(command):
    options = typer.main.get_command(_commands()).commands[command].params
    switches = [o for o in options if getattr(o, "is_flag", False) and not o.hidden]
    names = [name for o in switches for name in o.opts + o.secondary_opts if name.startswith("--")]
    assert names and [name for name in names if not clusters._SWITCH.fullmatch(name)] == []
