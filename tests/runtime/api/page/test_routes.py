import hashlib

from cake_runtime.api.page import PATHS
from tests.runtime.rig import until


async def test_only_the_pages_own_files_are_served_without_the_key(rig):
    await rig.serve({"a": "0-11"}, api_key="sesame")
    for path in PATHS:
        response = await rig.http.get(path)
        assert response.status == 200
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    for path in ("/page/other.js", "/page/..%2F__init__.py"):
        assert (await rig.http.get(path)).status == 401
        keyed = await rig.http.get(path, headers={"Authorization": "Bearer sesame"})
        assert keyed.status == 404


async def test_the_vendored_parser_is_the_build_that_its_notice_names(rig):
    await rig.serve({"a": "0-11"})
    build = await (await rig.http.get("/page/vendor/markdown-it.esm.min.mjs")).read()
    notice = await (await rig.http.get("/page/vendor/LICENSES.txt")).text()
    release, checksum, *_ = notice.splitlines()
    assert build.startswith(f"/*! {release} ".encode())
    assert checksum.split()[1] == hashlib.sha256(build).hexdigest()


async def test_the_first_load_is_not_reported_as_a_failover(rig):
    await rig.start_worker("a")
    await rig.stop_worker("a")
    rig.write_split({"a": "0-11"})
    await rig.start_master()
    await until(lambda: rig.pipeline.status().stages[0].message)
    assert not rig.pipeline.status().recovering
    await rig.start_worker("a")
    await until(lambda: rig.pipeline.ready)
    await rig.stop_worker("a")
    await until(lambda: rig.pipeline.status().recovering)
