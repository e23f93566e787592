import pytest

from tests.runtime.api.agent_model import AgentModel


@pytest.fixture
async def model(rig, monkeypatch):
    """A served model that reasons and calls tools as scripted."""
    return await AgentModel.serve(rig, monkeypatch)
