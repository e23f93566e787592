import asyncio
import codecs
import os

import pytest

from cake_planner.errors import CakeError
from cake_runtime.gateway.routes_file import RoutesFile, base_url
from tests.runtime.rig import until

TABLE = (
    '{\n"models": [{"name": "m", "later": 1, "backends": [{"url": "http://10.0.0.5:8080/"}]}]\n}\n'
)


@pytest.mark.parametrize(
    "text", ["host:81", "http://host:81/", " HTTP://Host:81/v1 ", "http://host:81/v1/"]
)
def test_a_url_may_be_written_as_for_a_client(text):
    assert base_url(text, "--backend") == "http://host:81"


@pytest.mark.parametrize(
    "text", ["", "ftp://host", "http://", "host:port", "a b", "http://me:hunter2@host", "host?x=1"]
)
def test_a_bad_url_is_explained_but_not_quoted(text):
    with pytest.raises(CakeError, match="--backend needs a URL like") as refusal:
        base_url(text, "--backend")
    assert "hunter2" not in str(refusal.value)


def test_a_file_may_have_a_bom_and_crlf_and_fields_of_a_later_release(tmp_path):
    (path := tmp_path / "routes").write_bytes(
        codecs.BOM_UTF8 + TABLE.replace("\n", "\r\n").encode()
    )
    assert RoutesFile(path).table.models[0].backends[0].url == "http://10.0.0.5:8080"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b"", "not a routing table"),
        (TABLE.encode("utf-16"), "UTF-8"),
        (b'{"models": [{}]}', "`name`"),
        (b'{"x":' + b"[" * 99_999, "not a routing table"),
        (b'{"models": [{"name": "m"}, {"name": "m"}]}', "the same name"),
        (b'{"peers": ["nowhere at all"]}', "needs a URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(tmp_path, data, cause):
    if data is not None:
        (tmp_path / "routes").write_bytes(data)
    with pytest.raises(CakeError, match=cause):
        RoutesFile(tmp_path / "routes")


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "routes")
    with pytest.raises(CakeError, match="is a pipe"):
        RoutesFile(tmp_path / "routes")


async def test_a_change_is_applied_and_a_broken_one_is_not(tmp_path, caplog):
    (path := tmp_path / "routes").write_text("{}")
    tables = []
    following = asyncio.create_task(RoutesFile(path).follow(lambda table, _: tables.append(table)))
    path.write_text("{")
    await until(lambda: "Keeping the previous routes" in caplog.text)
    path.write_text(TABLE)
    await until(lambda: len(tables) > 1)
    following.cancel()
    assert [len(table.models) for table in tables] == [0, 1]
