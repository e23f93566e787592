import pytest

from tests.operator.gateways.fleet import Fleet


@pytest.fixture
def fleet(world):
    with Fleet(world) as fleet:
        yield fleet
