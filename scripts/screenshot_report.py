"""Makes docs/images/report.png from the bundled example. Needs the `test` extra and Chromium."""

import io
import os
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Browser, Playwright, sync_playwright

import jitalloc as ja

ROOT = Path(__file__).resolve().parent.parent
WIDTH = 1100
SCALE = 2

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def find_chromium(playwright: Playwright) -> str | None:
    """The system's browser, or else Playwright's own if it is installed."""
    names = ("chromium", "chromium-browser", "google-chrome", playwright.chromium.executable_path)
    return next(filter(None, map(shutil.which, names)), None)


def launch(playwright: Playwright, executable: str) -> Browser:
    """A browser that keeps off the network. It is sandboxed, except for root, who cannot be."""
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    return playwright.chromium.launch(
        executable_path=executable, args=QUIET, chromium_sandbox=not is_root
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        executable = find_chromium(playwright)
        if executable is None:
            raise SystemExit("no browser found: install Chromium, or run `playwright install`")
        path = Path(folder, "report.html")
        ja.report(ROOT / "examples/distilgpt2-adam.json.gz", path, "torch-caching", "1.6GiB")
        page = launch(playwright, executable).new_page(
            viewport={"width": WIDTH, "height": 1800}, device_scale_factor=SCALE
        )
        page.goto(path.as_uri())
        page.click("[value=category]")
        page.locator("#map canvas").hover(position={"x": 600, "y": 250})
        last = page.locator("#map").bounding_box()
        assert last is not None
        bottom = last["y"] + last["height"] + 13
        shot = page.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom})
    image = Image.open(io.BytesIO(shot)).convert("RGB")
    image = image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1)
    image.save(ROOT / "docs/images/report.png", optimize=True)


if __name__ == "__main__":
    main()
