"""Reads a checkpoint's sentence-transformers files, with that library's defaults."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeVar, cast, get_args

import msgspec
from msgspec.structs import replace

from cake_planner.model.families import ENCODERS, architecture, generates
from cake_planner.model.model_files import ModelFiles
from cake_planner.model.pooling import Dense, PoolingMode, PoolingSettings, pooling_settings
from cake_planner.model.refusals import not_served

MODULES = "modules.json"
_MODEL = "config_sentence_transformers.json"
_TOKENIZER = "tokenizer_config.json"
_TRANSFORMER = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta"))

_LEGACY_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_NO_LIMIT = 2**31
"""A tokenizer without a limit saves one of 1e30."""
_ORDER = r"Transformer( Pooling( Dense){0,8}( Normalize)?)?"
_POOLED = "sentence_embedding"
_OTHER_MODEL = "choose a model without it"
_NO_MODULES = (
    f"the model has no {MODULES}, so its vectors are the mean over the tokens, and are not "
    "normalised; a model that was trained for embeddings usually has that file"
)
_NO_TEMPLATE = (
    f"inputs get no chat template, although without {MODULES} sentence-transformers applies one if "
    "the tokenizer has it; send texts in the form that the model was trained on"
)
_OWN_CODE = (
    "the model comes with code of its own, which is never run; if that differs from transformers' "
    "code, so do the results"
)

_T = TypeVar("_T")
_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
ReadJson = Callable[[str, type[Any]], Any]


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Releases differ in the package that holds a class. Another library's keeps its own."""
        return re.sub(r"^sentence_transformers\.(.*\.)?", "", self.type)


class _Model(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: _Size | None = None
    activation_fn: str | None = None


class _Transformer(msgspec.Struct):
    max_seq_length: _Size | None = None
    do_lower_case: bool | None = None
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] | None = None
    query_length: int | None = None
    document_length: int | None = None
    config_args: dict[str, Any] | None = None
    config_kwargs: dict[str, Any] | None = None
    tokenizer_args: dict[str, Any] | None = None
    processor_kwargs: dict[str, Any] | None = None


class _Dense(msgspec.Struct):
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: str = _POOLED
    module_output_name: str | None = None


class _Tokenizer(msgspec.Struct):
    model_max_length: float | None = None


class _Classifier(msgspec.Struct):
    """What config.json says about a reranker."""

    id2label: dict[str, Any] | None = None
    num_labels: int = 2
    pad_token_id: int | None = None
    classifier_pooling: str = "cls"
    sentence_transformers: _Model | None = None
    sbert_ce_default_activation_function: str | None = None


def read_pooling(
    files: ModelFiles, config: Mapping[str, Any], read: ReadJson
) -> PoolingSettings | None:
    """Returns None unless the files describe an embedder or a reranker."""

    def optional(kind: type[_T], *names: str) -> _T:
        return next((cast(_T, read(name, kind)) for name in names if name in files.names), kind())

    def settings_of(module: _Module, kind: type[_T]) -> _T:
        if (file := f"{module.path}/config.json") not in files.names:
            raise files.damaged(MODULES, f"calls for {file!r:.100}, which is missing")
        return cast(_T, read(file, kind))

    if MODULES not in files.names and (known := pooling_settings(config)):
        return known  # A bundle from `cake split` has them in its config.
    modules = optional(list[_Module], MODULES)
    family, name = str(config.get("model_type")), architecture(config)
    pooling = next((module for module in modules if module.kind == "Pooling"), None)
    classifies = name.endswith("ForSequenceClassification")
    if not pooling and (generates(config) or not (classifies or _is_bare(name, family))):
        return None

    model = optional(_Model, _MODEL) if modules else _Model()
    transformer = optional(_Transformer, *_TRANSFORMER) if modules else _Transformer()
    _check_modules(modules, classifies and not pooling)
    _check_transformer(transformer)
    prompts = {name: text or "" for name, text in model.prompts.items()}
    if model.default_prompt_name not in (None, *prompts):
        raise files.damaged(_MODEL, "names a default prompt that is not among its prompts")
    limit = transformer.max_seq_length or optional(_Tokenizer, _TOKENIZER).model_max_length
    settings = PoolingSettings(
        "embed",
        "mean",
        normalize=any(module.kind == "Normalize" for module in modules),
        prompts=prompts,
        default_prompt_name=model.default_prompt_name,
        max_tokens=int(limit) if limit and 1 <= limit < _NO_LIMIT else None,
        lower_case=bool(transformer.do_lower_case),
        truncate_dim=model.truncate_dim,
        notes=(_OWN_CODE,) * ("AutoModel" in str(config.get("auto_map"))),
    )
    if not modules and family not in ENCODERS:
        settings = replace(settings, notes=(*settings.notes, _NO_TEMPLATE))
    if pooling:
        mode = _mode(settings_of(pooling, dict[str, Any]), any(prompts.values()))
        dense = tuple(_dense(m.path, settings_of(m, _Dense)) for m in modules if m.kind == "Dense")
        if dense and mode in ("mean", "max") and family not in ENCODERS:
            # Such a vector is complete only once the master has joined those of all chunks.
            raise not_served(f"a Dense module after a decoder's {mode} is not served", _OTHER_MODEL)
        return replace(settings, mode=mode, dense=dense)
    if classifies:
        return _reranker(settings, read("config.json", _Classifier), model, family)
    if modules:
        raise not_served(f"{MODULES} lists no Pooling module", "choose a model with one")
    return replace(settings, notes=(*settings.notes, _NO_MODULES))


def settings_files(names: Iterable[str]) -> list[str]:
    """Those of a repository's files that `read_pooling` may need beside config.json."""
    own = MODULES, _MODEL, _TOKENIZER, *_TRANSFORMER
    return [name for name in names if name in own or re.fullmatch(r"\d+_\w+/config\.json", name)]


def _is_bare(name: str, family: str) -> bool:
    """Whether the model has no head, or only the one that an encoder is pretrained with."""
    if family in ENCODERS:
        return not name or name.endswith(("Model", "MaskedLM", "PreTraining"))
    return name.endswith("Model") and not name.endswith("LMHeadModel")


def _check_modules(modules: list[_Module], reranks: bool) -> None:
    served = ["Transformer"] if reranks else ["Transformer", "Pooling", "Dense", "Normalize"]
    kinds = [module.kind for module in modules if module.kind != "Dropout"]
    if other := next((kind for kind in kinds if kind not in served), None):
        raise not_served(f"the module {other!r:.100} in {MODULES} is not served", _OTHER_MODEL)
    if modules and not re.fullmatch(_ORDER, " ".join(kinds)):
        raise not_served(
            f"the modules in {MODULES} are served only in the order {', '.join(served)}",
            "choose another model",
        )
    if modules and (folder := modules[0].path):
        raise not_served(
            f"{MODULES} places the model in the folder {folder!r:.100}",
            "save it again with a current sentence-transformers",
        )


def _check_transformer(transformer: _Transformer) -> None:
    if "message" in transformer.modality_config:
        raise not_served(
            "a chat template around the inputs (the modality 'message') is not served", _OTHER_MODEL
        )
    served = "max_seq_length", "do_lower_case", "modality_config"
    for name, value in msgspec.structs.asdict(transformer).items():
        if value and name not in served:
            raise not_served(f"{name} in {_TRANSFORMER[0]} is not served", _OTHER_MODEL)


def _mode(pooling: Mapping[str, Any], has_prompts: bool) -> PoolingMode:
    legacy = [mode for key, mode in _LEGACY_MODES.items() if pooling.get(key)]
    modes = pooling.get("pooling_mode") or legacy or "mean"
    mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    if mode not in get_args(PoolingMode):
        raise not_served(
            f"the pooling mode {mode!r:.100} is not served",
            f"choose a model with one of {', '.join(get_args(PoolingMode))}",
        )
    if has_prompts and mode != "lasttoken" and not pooling.get("include_prompt", True):
        raise not_served(
            "pooling that leaves out the prompt (include_prompt: false) is not served", _OTHER_MODEL
        )
    return cast(PoolingMode, mode)


def _dense(folder: str, dense: _Dense) -> Dense:
    others = {
        "use_residual": dense.use_residual,
        "module_input_name": dense.module_input_name != _POOLED,
        "module_output_name": dense.module_output_name not in (None, _POOLED),
    }
    if setting := next(filter(others.get, others), None):
        raise not_served(f"a Dense module with {setting} is not served", _OTHER_MODEL)
    return Dense(folder, _activation(dense.activation_function, "tanh") == "tanh")


def _activation(path: str, served: str) -> str:
    """Takes the path of a torch class."""
    if (name := path.rpartition(".")[2].lower()) not in ("identity", served):
        raise not_served(f"the activation {path!r:.100} is not served", _OTHER_MODEL)
    return name


def _reranker(
    settings: PoolingSettings, config: _Classifier, model: _Model, family: str
) -> PoolingSettings:
    if (labels := len(config.id2label or ()) or config.num_labels) != 1:
        raise not_served(
            f"a model for SequenceClassification with {labels} labels is not served",
            "name a reranker, which has one",
        )
    path = (
        model.activation_fn
        or (config.sentence_transformers and config.sentence_transformers.activation_fn)
        or config.sbert_ce_default_activation_function
        or "Sigmoid"
    )
    activation = _activation(path, "sigmoid")
    if family not in ENCODERS:
        mode, pad_token = "lasttoken", config.pad_token_id
    else:
        averages = family == "modernbert" and config.classifier_pooling == "mean"
        mode, pad_token = "mean" if averages else "cls", None
    return replace(settings, task="rerank", mode=mode, activation=activation, pad_token=pad_token)
