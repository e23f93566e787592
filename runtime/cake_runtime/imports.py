"""Makes the large imports of a starting process cheaper."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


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


def import_transformers_without_torch() -> None:
    """For a process that needs only tokenizers. It does nothing if either is imported already.

    transformers looks for torch once, on import. If it finds it, even a config imports it.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]  # Python then finds no such module.
    try:
        import_module("transformers")
    finally:
        del sys.modules["torch"]
