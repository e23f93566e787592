import gc
import os

import psutil
import pytest
from aiohttp import web_app
from hypothesis import settings

from cake_runtime.model.malloc import return_freed_memory

# Triton reads this once, on import, and transformers may import it for any test.
os.environ["TRITON_INTERPRET"] = "1"
# Test processes run side by side, so torch's idle threads must not spin.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

EXTERNAL_FIXTURES = {"plane", "chromium", "smollm"}
GROWTH_BYTES = 200 << 20


@pytest.fixture(scope="module", autouse=True)
def returning_memory():
    """Three processes that each keep their largest models' garbage can fill the machine."""
    before = psutil.Process().memory_info().rss
    yield
    # aiohttp caches the last 1,024 handlers, and with them whole servers and their models.
    web_app._cached_build_middleware.cache_clear()
    if psutil.Process().memory_info().rss > before + GROWTH_BYTES:
        gc.collect()
        return_freed_memory()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that `make test-quick` leaves out."""
    for item in items:
        if EXTERNAL_FIXTURES.intersection(item.fixturenames):
            item.add_marker("external")
