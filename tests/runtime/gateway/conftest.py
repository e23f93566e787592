import pytest

from tests.runtime.gateway.fleet import Fleet


@pytest.fixture
async def fleet(tmp_path):
    async with Fleet(tmp_path) as running:
        yield running
