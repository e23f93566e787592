from functools import cache

import pytest


@pytest.fixture(scope="session")
def vision_checkpoint(tmp_path_factory):
    """Gives a family's tiny model, and its folder."""
    from tests.runtime.tiny_vision import save_vision_model

    @cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        return save_vision_model(family, folder), folder

    return save
