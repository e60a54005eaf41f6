"""Opens a report in Chromium, and reads it."""

import io
import json
import re
from importlib import import_module

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from scripts.screenshot_report import find_chromium, launch
from tests.conftest import absent


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        executable = find_chromium(playwright)
        if executable is None:
            absent("Chromium is not installed")
        yield launch(playwright, executable)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.html"


@pytest.fixture
def visit(browser, path):
    """Opens the report. The test fails if the page logs anything or asks for another file."""
    complaints, requests, pages = [], set(), []

    def opened(width=1100, **options):
        page = browser.new_page(viewport={"width": width, "height": 1500}, **options)
        page.set_default_timeout(15_000)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: requests.add(request.url))
        page.goto(path.as_uri())
        pages.append(page)
        page.evaluate("view.ready")  # the packed figures are read
        return page

    yield opened
    for page in pages:
        page.close()
    assert complaints == []
    assert requests == {path.as_uri()}


@pytest.fixture
def untuned(monkeypatch):
    limit(monkeypatch, "report._MOST_TUNED", 0)


def limit(monkeypatch, name, value):
    module, constant = name.split(".")
    monkeypatch.setattr(
        import_module(f"jitalloc.answers.pictures.report.{module}"), constant, value
    )


def figures(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text("utf-8"))[1])


def mapped_bytes(path):
    return {part["colour"]: sum(part["bytes"]) for part in figures(path)["map"]["parts"]}


def move(page, chart, across, down=0.5):
    """Put the mouse at these shares of a chart's width and height."""
    box = page.locator(f"{chart} canvas").bounding_box()
    page.mouse.move(int(box["x"] + across * box["width"]), int(box["y"] + down * box["height"]))


def numbers(page, selector):
    return [int(n) for n in re.findall(r"\d+", page.inner_text(selector).replace(",", ""))]


def pixel(page, chart, across, down):
    image = Image.open(io.BytesIO(page.locator(f"{chart} canvas").screenshot())).convert("RGB")
    return image.getpixel((across * image.width, down * image.height))
