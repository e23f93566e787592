import math
from pathlib import Path

import pytest
from transformers import pipeline

from cake_planner.model.adapter_reader import read_adapters
from cake_planner.model.hub import read_model
from cake_planner.model.memory import workload
from cake_recipes.dpo import command
from cake_runtime.api.text.tokenizer import Tokenizer
from tests.recipes import toys
from tests.runtime.rig import OwnDevice, Rig
from tests.runtime.tiny import tiny_model


@pytest.fixture(scope="module", params=["null", 8], ids=["whole", "lora"])
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    return command.run(
        toys.flags(
            model=toys.save_llama(folder / "base"),
            dataset=toys.save_rows(folder / "train.jsonl", toys.preferences(64)),
            eval_dataset=toys.save_rows(folder / "test.jsonl", toys.preferences(16, seed=1)),
            output_dir=folder / "out",
            lora_rank=request.param,
            use_cpu=True,
            learning_rate="1e-2",
            beta=1,
            max_steps=16,
            logging_steps=1,
        )
    )


def test_the_loss_falls_on_rows_that_were_held_out(trained):
    first, *_, last = trained.state.log_history
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-3)
    assert last["eval_loss"] < 0.45
    assert last["eval_rewards/accuracies"] == 1


def test_no_kernel_comes_from_the_hub(trained):
    assert not trained.model.use_kernels


def test_the_weights_have_the_same_permissions_as_the_config(trained):
    folder = Path(trained.args.output_dir)
    files = folder / "config.json", *folder.glob("adapter/*.safetensors")
    assert {file.stat().st_mode for file in files} == {
        (folder / "model.safetensors").stat().st_mode
    }


async def test_the_saved_model_is_served_on_two_workers(trained, tmp_path):
    folder = trained.args.output_dir
    async with Rig(tmp_path) as rig:
        for name in "ab":
            await rig.start_worker(name, OwnDevice(folder, None, "cpu"))
        shape, tokenizer = rig.runners["a"].shape, Tokenizer(folder, read_model(folder))
        load = workload(shape, context=64, dtype="float32")
        await rig.serve({"a": "0", "b": "1"}, shape=shape, tokenizer=tokenizer, load=load)
        reply = await rig.text("cat tea key", 6, temperature=0)
    assert reply.split()[0] == "yes"
    assert reply.split() == greedy(folder) != greedy(f"{folder}/../base")


def greedy(folder):
    prompt = toys.said("user", "cat tea key")
    (answer,) = pipeline("text-generation", folder)(prompt, max_new_tokens=6, do_sample=False)
    return answer["generated_text"][-1]["content"].split()


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_the_adapter_of_a_mixture_of_experts_can_be_served(family, tmp_path):
    base = toys.save_model(tmp_path / "base", tiny_model(family))
    rows = toys.save_rows(tmp_path / "train.jsonl", toys.preferences(8))
    settings = {"lora_rank": 4, "use_cpu": True, "max_steps": 1}
    command.run(toys.flags(model=base, dataset=rows, output_dir=tmp_path / "out", **settings))
    assert read_adapters([f"dpo={tmp_path}/out/adapter"], read_model(base))
