"""A draft model for a tiny random one."""

import copy
import shutil
from pathlib import Path

import torch

from cake_runtime.master import draft_engine
from cake_runtime.master.speculation import SpeculationPolicy


def save_draft(model, model_folder, folder):
    """It is the model with noise in its layers, so it guesses many tokens, and not all."""
    draft, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for matrix in (p.data for p in draft.model.layers.parameters() if p.dim() > 1):
        matrix += 0.02 * matrix.std() * torch.randn(matrix.shape, generator=generator)
    draft.save_pretrained(folder)
    for path in Path(model_folder).glob("tokenizer*"):
        shutil.copy(path, folder)
    return str(folder)


def always_draft(set_attribute):
    """Such a draft is as slow as its model, so it would rightly be left unused."""
    set_attribute(SpeculationPolicy, "draft_seconds", 1e-6)
    set_attribute(draft_engine, "LEAST_WAIT_SECONDS", 0.2)
