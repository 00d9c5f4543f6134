"""Real Chromium on a test machine, which is where the servers can be reached."""

from __future__ import annotations

import json
import sys

from tests.testbed.machines import Machine
from tests.testbed.tools import require_tool

_VISIT = """
import json, os, sys
from playwright.sync_api import TimeoutError, sync_playwright
chromium, base, visits = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
    context = browser.new_context(viewport={"width": 1400, "height": 1600})
    page = context.new_page()
    page.set_default_timeout(45_000)
    page.goto(base)
    dialog = page.get_by_role("dialog")
    dialog.locator("input").fill(os.environ["RAY_AUTH_TOKEN"])
    with page.expect_navigation():
        dialog.get_by_role("button", name="Submit").click()
    for _ in range(2):  # From the cache, so Ray answers with 304.
        page.reload()
        page.get_by_text("Recent jobs").wait_for()
    assert not dialog.count()
    for path, click, wanted in visits:
        try:
            if path is None:
                page.get_by_text(click).first.click()
            else:
                page.goto(base + path)
            if click and path:
                page.get_by_role("row").filter(has_text=click).get_by_role("link").first.click()
            page.get_by_text(wanted).first.wait_for()
        except TimeoutError:
            sys.exit(f"Never saw {wanted!r} at {page.url}, which shows: {page.inner_text('body')!r}")
        print(page.inner_text("body"))
    browser.close()
"""
_READ = """
import json, sys
from playwright.sync_api import sync_playwright
chromium, url, *selectors = sys.argv[1:]
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
    page = browser.new_page(viewport={"width": 1400, "height": 1600})
    page.goto(url)
    print(json.dumps([page.inner_text(selector) for selector in selectors]))
"""


def read_pages(machine: Machine, url: str, *selectors: str) -> list[str]:
    """The text of those parts of a page that needs no login."""
    return json.loads(
        machine.run(sys.executable, "-c", _READ, require_tool("chromium"), url, *selectors).stdout
    )


def browse(machine: Machine, base: str, *visits: tuple[str | None, str | None, str]) -> str:
    """Type the token in and reload twice. Then for each (path, row to open, text), wait for the text.

    With no path, it stays on the page and clicks that text. Gives all the text that was seen.
    """
    argv = (sys.executable, "-c", _VISIT, require_tool("chromium"), base, json.dumps(visits))
    return machine.run(*argv, timeout=240).stdout
