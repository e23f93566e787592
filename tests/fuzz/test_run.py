import pytest

from tests.fuzz.run import fuzz


@pytest.mark.external
async def test_a_short_run_leaves_the_servers_up_and_the_bystander_unchanged(tmp_path):
    fuzzer = await fuzz(tmp_path, 1, lambda fuzzer, _: fuzzer.sent < 200)
    for target in "master", "gateway":
        assert fuzzer.outcomes[target][200] > 10 < fuzzer.outcomes[target][400]
    assert all(fuzzer.outcomes["relay"][status] for status in (200, 400, 409))
    assert fuzzer.bystander_replies > 0
