"""Reads peft's adapter_config.json, and refuses each option that would change the result. Pure."""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, TypeVar

import msgspec

from cake_planner.errors import CakeError
from cake_planner.model.adapters import MAX_RANK

CONFIG = "adapter_config.json"
MERGE = "merge it into its base with peft's merge_and_unload(), and serve the result as a model"

HARMLESS = {
    # Descriptions.
    *("peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
    # They chose the modules, which the tensors now show.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    "ensure_weight_tying",
    # Only for training. peft turns `fan_in_fan_out` off for a linear module.
    *("lora_dropout", "runtime_config", "fan_in_fan_out", "velora_config", "monteclora_config"),
    # They take effect only through another field.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size"),
}
NOT_IMPLEMENTED = {
    "use_dora": "DoRA",
    "modules_to_save": "modules that are replaced whole",
    "lora_bias": "a bias of the update",
    "trainable_token_indices": "trained tokens",
    "target_parameters": "updates to parameters that are not linear modules, such as experts",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "repeated layers",
    "megatron_config": "Megatron's layers",
}
_PLAIN_INITIALISATIONS = "gaussian", "eva", "orthogonal", "mica", "nora"
"""The others, such as pissa and loftq, subtract the first update from the base's weights."""

_NUMBERS = "r", "lora_alpha"
"""For any other field, null means its default."""

_T = TypeVar("_T")
_Rank = Annotated[int, msgspec.Meta(gt=0)]
_Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_FEW = msgspec.Meta(max_length=10_000)


class LoraSettings(msgspec.Struct, frozen=True, dict=True):
    """The fields that are implemented, with peft's defaults."""

    peft_type: str
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: Annotated[dict[str, _Rank], _FEW] = {}
    alpha_pattern: Annotated[dict[str, _Alpha], _FEW] = {}
    task_type: str = "CAUSAL_LM"
    bias: str = "none"
    init_lora_weights: bool | str = True

    def rank(self, module: str) -> int:
        """`module` is the name in the model that peft has wrapped."""
        return self._for_module(module, self.rank_pattern, self.r)

    def scale(self, module: str) -> float:
        alpha = self._for_module(module, self.alpha_pattern, self.lora_alpha)
        return alpha / (math.sqrt(self.rank(module)) if self.use_rslora else self.rank(module))

    def _for_module(self, module: str, values: Mapping[str, _T], default: _T) -> _T:
        return next((v for key, v in values.items() if self.patterns[key].match(module)), default)

    @cached_property
    def patterns(self) -> dict[str, re.Pattern[str]]:
        keys = *self.rank_pattern, *self.alpha_pattern
        return {key: re.compile(rf"(.*\.)?({key})$") for key in keys}


def lora_settings(config: Mapping[str, Any]) -> LoraSettings:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise unsupported(f"its peft_type is {kind!r:.60}, and only LORA is served")
    given = {
        field: value for field, value in config.items() if value is not None or field in _NUMBERS
    }
    for field in sorted(given.keys() - HARMLESS - set(LoraSettings.__struct_fields__)):
        if given[field]:
            feature = NOT_IMPLEMENTED.get(field, "an option that this release does not know")
            raise unsupported(f"it sets {field:.60} ({feature}), which is not implemented")
    try:
        settings = msgspec.convert(given, LoraSettings)
        _ = settings.patterns
    except (msgspec.ValidationError, re.error, RecursionError, OverflowError) as error:
        raise invalid(f"{CONFIG} is malformed ({error})") from None
    _check(settings)
    return settings


def _check(settings: LoraSettings) -> None:
    if settings.bias != "none":
        raise unsupported(f"it sets bias to {settings.bias!r:.60}, which is not implemented")
    if settings.task_type != "CAUSAL_LM":
        raise unsupported(f"its task_type is {settings.task_type!r:.60}, and not CAUSAL_LM")
    start = settings.init_lora_weights
    if isinstance(start, str) and start.lower() not in _PLAIN_INITIALISATIONS:
        raise unsupported(
            f"it sets init_lora_weights to {start!r:.60}, which changes the base's weights",
            f"save it with path_initial_model_for_weight_conversion, or {MERGE}",
        )
    if (rank := max([settings.r, *settings.rank_pattern.values()])) > MAX_RANK:
        raise unsupported(f"its rank is {rank!s:.20}, and the limit is {MAX_RANK}")


def unsupported(problem: str, next_step: str = MERGE) -> CakeError:
    return CakeError(f"{problem}; {next_step}", "UnsupportedAdapter")


def invalid(problem: str, next_step: str = "save it again with peft") -> CakeError:
    return CakeError(f"{problem}; {next_step}", "InvalidAdapter")
