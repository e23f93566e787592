"""Imports transformers without the parts of torch that a process never uses.

Each replacement lasts only for the import. A library that asks for more than a replacement offers
gets the real module, so another release of it can only be slower to import.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

_MASK_HELPERS = "torch._dynamo._trace_wrapped_higher_order_op"
_allowed = False


def allow_lean_imports() -> None:
    """Only the `cake` command may. Another program may need what transformers then lacks."""
    global _allowed
    _allowed = True


@contextmanager
def long_lived() -> Iterator[None]:
    """For code whose objects last as long as the process. The garbage collector never scans them.

    Those scans take a quarter of the time to import torch and transformers.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()


def import_transformers_for_tokenizers() -> None:
    """transformers looks for torch once, on import. If it finds it, even a config imports it."""
    if _allowed and "torch" not in sys.modules and "transformers" not in sys.modules:
        with _replaced(sys.modules, torch=None):
            _import_transformers()


def import_transformers_for_layers() -> None:
    """Leaves out transformers' use of torch.compile, torch.distributed and accelerate.

    torch.distributed itself stays usable, and tensor parallelism calls it directly.
    """
    if not _allowed or "transformers" in sys.modules or "torch._dynamo" in sys.modules:
        return
    torch = import_module("torch")
    # transformers remembers both answers, and supports installations that give them.
    with (
        _replaced(sys.modules, accelerate=None),
        _replaced(vars(torch.distributed), is_available=lambda: False),
    ):
        utils = _import_transformers().utils
        for check in "is_accelerate_available", "is_torch_distributed_available":
            getattr(utils, check, bool)()
    # These decorators only mark a function for torch.compile.
    marks = {"allow_in_graph": _unmarked, "assume_constant_result": _unmarked, "disable": _unmarked}
    masks = _LazyModule(
        _MASK_HELPERS,
        TransformGetItemToIndex=lambda: import_module(_MASK_HELPERS).TransformGetItemToIndex(),
    )
    with (
        _replaced(vars(torch), _dynamo=_LazyModule("torch._dynamo", **marks)),
        _replaced(vars(torch.compiler), **marks),
        _replaced(sys.modules, **{_MASK_HELPERS: masks}),
    ):
        import_module("transformers.modeling_utils")
        import_module("transformers.masking_utils")


def _import_transformers() -> ModuleType:
    """`transformers` and `transformers.models` each scan every model's source. One scan will do."""
    transformers = import_module("transformers")
    utils = vars(import_module("transformers.utils.import_utils"))
    if scan := utils.get("create_import_structure_from_path"):
        models = Path(transformers.__path__[0], "models")

        def remembered(path: str | Path) -> Any:
            return scan(models if Path(path) == models / "__init__.py" else path)

        with _replaced(utils, create_import_structure_from_path=remembered):
            import_module("transformers.models")
    return transformers


class _LazyModule(ModuleType):
    """Has the given names, and imports the real module for any other."""

    def __init__(self, name: str, **names: Any) -> None:
        super().__init__(name)
        vars(self).update(names)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` and the import system probe every module for these.
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(import_module(self.__name__), name)


def _unmarked(function: Any = None, *_: Any, **__: Any) -> Any:
    return _unmarked if function is None else function


@contextmanager
def _replaced(namespace: dict[str, Any], **values: Any) -> Iterator[None]:
    """In `sys.modules`, None hides a module. An entry that is assigned meanwhile stays."""
    before = {name: namespace[name] for name in values if name in namespace}
    namespace.update(values)
    try:
        yield
    finally:
        for name, value in values.items():
            with suppress(KeyError):
                if namespace[name] is value:
                    del namespace[name]
        for name, value in before.items():
            namespace.setdefault(name, value)
