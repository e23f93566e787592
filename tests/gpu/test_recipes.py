"""The recipes in mixed precision, and FSDP over NCCL."""

import pytest
import torch

pytest.importorskip("trl", reason="the recipes need the `train` extra")

from cake_recipes import classify, dpo, grpo
from tests.recipes import toys


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.delenv("WANDB_API_KEY", raising=False)


def losses(recipe, folder, model, rows, **settings):
    trainer = recipe.command.run(
        toys.flags(
            model=model(folder / "base"),
            dataset=toys.save_rows(folder / "rows.jsonl", rows),
            output_dir=folder / "out",
            logging_steps=1,
            **settings,
        )
    )
    assert trainer.model.device.type == "cuda"
    assert not trainer.model.use_kernels
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_dpo(tmp_path):
    settings = {"lora_rank": 8, "learning_rate": "1e-2", "beta": 1, "max_steps": 16}
    assert losses(dpo, tmp_path, toys.save_llama, toys.preferences(64), **settings)[-1] < 0.5


def test_classify(tmp_path):
    settings = {"learning_rate": "5e-3", "max_steps": 40, "per_device_train_batch_size": 16}
    assert losses(classify, tmp_path, toys.save_roberta, toys.comments(128), **settings)[-1] < 0.3


def test_grpo(tmp_path):
    grpo.command.run(toys.flags(**toys.grpo_settings(tmp_path)))
    assert toys.chance_of("yes", tmp_path / "out") > 0.3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each process")
def test_grpo_under_fsdp(tmp_path):
    toys.check_fsdp(tmp_path)
