"""Read a cluster's dashboard, as JSON or in a real browser."""

import contextlib
import shutil

import pytest
import requests

QUIET = "quic background-networking component-update sync".split()

# This script counts the pixels of the tile map that show finished and running tiles.
COLOURS = """() => {
    const map = document.getElementById("map"), counts = {};
    const data = map.getContext("2d").getImageData(0, 0, map.width, map.height).data;
    for (let at = 0; at < data.length; at += 4) counts[data[at]] = (counts[data[at]] ?? 0) + 1;
    return {done: counts[0x2b] ?? 0, running: counts[0xf0] ?? 0};
}"""


def address(client, name="pipeline"):
    return client.dashboard_link.removesuffix("status") + name


def jobs(client):
    """Return the figures of each job on the page, the newest first."""
    return requests.get(address(client, "pipeline/figures.json"), timeout=10).json()["jobs"]


@contextlib.contextmanager
def browser_page():
    """Yield a Playwright page in Chromium, and fail afterwards if one of its scripts raised."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("needs Chromium on the PATH")
    sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright

    with sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in QUIET]
        page = playwright.chromium.launch(executable_path=browser, args=flags).new_page()
        errors = []
        page.on("pageerror", errors.append)
        yield page
        assert not errors
