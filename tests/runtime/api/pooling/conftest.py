import pytest


@pytest.fixture
async def rig(tmp_path):
    from tests.runtime.api.pooling.pooling_rig import PoolingRig

    async with PoolingRig(tmp_path) as running:
        yield running
