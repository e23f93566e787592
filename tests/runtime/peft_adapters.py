"""Saves LoRA adapters with peft, and gives peft's merged models as the reference."""

import copy
import json
import shutil
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from cake_planner.model.adapter_reader import WEIGHTS
from cake_planner.model.peft_config import CONFIG


def save_adapter(model, folder, seed=0, **settings):
    """Both matrices are random, so that it changes the model without training."""
    torch.manual_seed(seed)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    get_peft_model(copy.deepcopy(model), LoraConfig(**settings)).save_pretrained(folder)
    return str(folder)


def merged(base, adapter):
    """`base` is a model or its folder."""
    if isinstance(base, str):
        base = AutoModelForCausalLM.from_pretrained(base)
    return PeftModel.from_pretrained(copy.deepcopy(base), adapter).merge_and_unload().eval()


def edited(adapter, folder, tensors=lambda same: same, **config):
    shutil.copytree(adapter, folder)
    path = Path(folder, CONFIG)
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    save_file(tensors(load_file(Path(adapter, WEIGHTS))), Path(folder, WEIGHTS))
    return str(folder)
