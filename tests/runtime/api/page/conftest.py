import os
import re
import shutil
import subprocess
import time

import pytest
from playwright.async_api import async_playwright, expect

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="package")
def chromium(tmp_path_factory):
    """The DevTools URL of a browser that all tests share.

    Each test connects from its own event loop.
    """
    if not (program := shutil.which(os.environ.get("CHROMIUM", "chromium"))):
        pytest.skip("THE WEB PAGE IS NOT TESTED: install chromium, or name one in CHROMIUM")
    profile = tmp_path_factory.mktemp("chromium")
    port_file = profile / "DevToolsActivePort"
    command = [program, *FLAGS, f"--user-data-dir={profile}", "--remote-debugging-port=0"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium needs this flag to start as root.
    with subprocess.Popen(command) as browser:
        try:
            while not (port_file.exists() and port_file.read_text()):
                assert browser.poll() is None
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port_file.read_text().split()[0]}"
        finally:
            browser.terminate()


@pytest.fixture
async def page(chromium, rig):
    """A browser tab.

    The test fails on a script error, a Content Security Policy violation, or a request to another
    server, in this tab or in any other that it opens.
    """
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.connect_over_cdp(chromium)
        async with await browser.new_context() as context:
            errors, requests = [], []
            context.on("weberror", lambda event: errors.append(event.error))
            context.on(
                "console", lambda line: "Security Policy" in line.text and errors.append(line)
            )
            context.on("request", lambda request: requests.append(request.url))
            yield await context.new_page()
    assert not errors
    assert all(re.sub("//[^/]*@", "//", url).startswith(f"{rig.url}/") for url in requests)
