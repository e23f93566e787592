"""The policy model that DPO and GRPO train, either in full or through a LoRA adapter."""

from typing import Any

from peft import LoraConfig
from transformers import AutoConfig
from trl import DPOConfig, GRPOConfig

from cake_planner.errors import CakeError
from cake_recipes.settings import Positive, Recipe

_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"
_ATTENTION = r".*\.(self_attn|linear_attn)\.\w*proj\w*"


class PolicyRecipe(Recipe, kw_only=True):
    lora_rank: Positive | None = None


def policy(recipe: PolicyRecipe, arguments: DPOConfig | GRPOConfig) -> dict[str, Any]:
    """The keyword arguments that both of TRL's trainers take."""
    # By default transformers would download kernels from the Hub, and run them.
    loading = {"revision": recipe.model_revision, "use_kernels": False}
    # By default TRL would spread each process's copy over all the GPUs.
    if arguments.world_size > 1:
        loading["device_map"] = None
    arguments.model_init_kwargs = loading | dict(arguments.model_init_kwargs or {})  # type: ignore[arg-type]
    return {"model": recipe.model, "args": arguments, "peft_config": _lora(recipe, arguments)}


def _lora(recipe: PolicyRecipe, arguments: DPOConfig | GRPOConfig) -> LoraConfig | None:
    if not (rank := recipe.lora_rank):
        return None
    if arguments.fsdp:
        raise CakeError("an adapter cannot be merged into sharded weights; drop lora_rank or fsdp")
    config = AutoConfig.from_pretrained(
        recipe.model, revision=recipe.model_revision, trust_remote_code=arguments.trust_remote_code
    ).get_text_config()
    # peft's "all-linear" includes routers and routed experts, whose adapters cannot be served.
    has_experts = any(getattr(config, name, 0) for name in _EXPERT_COUNTS)
    targets = _ATTENTION if has_experts else "all-linear"
    return LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=targets)
