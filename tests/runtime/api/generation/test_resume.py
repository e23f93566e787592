import pytest

from cake_runtime.api.errors import CannotResume
from cake_runtime.api.generation.resume import Resume

BASE = {"weights": "w"}


def test_a_reply_needs_only_its_own_adapter_to_be_equal():
    resume = Resume(fingerprint=BASE | {"adapter sql": "1", "adapter chat": "2"})
    resume.check(BASE, "any")
    resume.check(BASE | {"adapter sql": "1", "adapter new": "3"}, "sql")
    for name, adapters in ("sql", {}), ("sql", {"adapter sql": "9"}), ("new", {"adapter new": "3"}):
        with pytest.raises(CannotResume, match=f"differs in its adapter {name}"):
            resume.check(BASE | adapters, name)
