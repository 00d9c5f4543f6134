"""Real Chromium on a test machine, which is where the servers can be reached."""

from __future__ import annotations

import json

from tests.testbed.machines import Machine
from tests.testbed.tools import require_tool

_VISIT = """
import json, os, sys
from playwright.sync_api import TimeoutError, sync_playwright
chromium, base, visits = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
    context = browser.new_context(viewport={"width": 1400, "height": 1600})
    credentials = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    context.request.post(f"{base}/api/authenticate", headers=credentials)
    page = context.new_page()
    page.goto(base)
    for path, click, wanted in visits:
        page.goto(base + path)
        try:
            if click:
                page.get_by_role("row").filter(has_text=click).get_by_role("link").first.click(timeout=45_000)
            page.get_by_text(wanted).first.wait_for(timeout=45_000)
        except TimeoutError:
            sys.exit(f"Never saw {wanted!r} at {page.url}, which shows: {page.inner_text('body')!r}")
        print(page.inner_text("body"))
    browser.close()
"""


def browse(machine: Machine, base: str, *visits: tuple[str, str | None, str]) -> str:
    """Log in. For each (path, row to open, text), wait for the text. Give all the text that was seen."""
    argv = ("python", "-c", _VISIT, require_tool("chromium"), base, json.dumps(visits))
    return machine.run(*argv, timeout=240).stdout
