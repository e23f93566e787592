import os

import pytest

from cake_runtime.model import kernel_cache as module
from cake_runtime.model.cpu.library import build_library
from cake_runtime.model.kernel_cache import kernel_cache

FAKE_COMPILER = """sh -c 'for last; do :; done; case $last in *.so) echo code >"$last"; esac' cc"""


@pytest.fixture(autouse=True)
def named(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"CAKE_KERNEL_CACHE": str(tmp_path)})


def test_the_cpu_kernels_are_built_there(tmp_path):
    assert build_library(FAKE_COMPILER, "").parent == tmp_path / "cpu"


@pytest.mark.parametrize("own", [None, "/the/users/own"])
def test_triton_compiles_there_unless_it_has_its_own_setting(tmp_path, own):
    from triton import knobs

    from cake_runtime.model.cuda.triton_cache import use_checked_cache

    os.environ.update({"TRITON_CACHE_DIR": own} if own else {})
    with knobs.cache.scope():
        use_checked_cache()
        assert os.environ["TRITON_CACHE_DIR"] == (own or str(tmp_path / "triton"))


def test_the_oldest_entries_beyond_the_limit_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_BYTES", 25)
    folder = tmp_path / "kind"
    new, recent, old, ancient = f"{1:016x}.so", "R" * 52, "O" * 52, f"{2:016x}.so"
    names = [new, f"{recent}/code", f"{old}/code", ancient, "src/main.c", "notes"]
    for age, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name.partition("/")[0], (100 - age, 100 - age))
    assert {entry.name for entry in kernel_cache("kind").iterdir()} == {new, recent, "src", "notes"}


def test_the_real_names_of_kernels_count_as_entries(tmp_path, monkeypatch):
    from triton.runtime.cache import _base32

    (kernel := tmp_path / "cpu" / _base32("ab" * 32)).mkdir(parents=True)
    library = build_library(FAKE_COMPILER, "")
    monkeypatch.setattr(module, "MAX_BYTES", -1)
    kernel_cache("cpu")
    assert not kernel.exists() and not library.exists()


def test_an_unknown_users_home_is_passed_over(caplog):
    os.environ["CAKE_KERNEL_CACHE"] = "~no-such-user"
    assert kernel_cache("cpu") is None
    assert "no such home" in caplog.text


def test_a_folder_that_cannot_be_made_is_passed_over(tmp_path, caplog):
    (tmp_path / "cpu").touch()
    assert kernel_cache("cpu") is None
    assert "File exists" in caplog.text


def test_a_full_disk_is_passed_over(monkeypatch, caplog):
    monkeypatch.setattr(module, "MAX_BYTES", 1 << 70)
    assert kernel_cache("cpu") is None
    assert "nearly full" in caplog.text
