"""Chromium fixtures, and measurements on screenshots."""

import cv2
import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from support.programs import find_program

MARKUP = """</script></style></title>"'><img class="injected" src=x onerror=alert(1)><!--"""
PHONE_VIEWPORT = {"width": 360, "height": 740}


# Not session-scoped: Playwright occupies the thread's event loop while it runs.
@pytest.fixture(scope="module")
def browser():
    path = find_program("chromium")
    with sync_playwright() as playwright:
        # SwiftShader provides WebGL on machines without a GPU.
        chromium = playwright.chromium.launch(executable_path=path, args=["--enable-unsafe-swiftshader"])
        yield chromium
        chromium.close()


@pytest.fixture
def context(browser):
    browser_context = browser.new_context(viewport={"width": 1000, "height": 800})
    browser_context.set_default_timeout(60_000)
    yield browser_context
    browser_context.close()


def decode_image(content):
    """Decode a PNG or JPEG file to RGB."""
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)[..., ::-1].astype(int)


def find_color(pixels, color, tolerance=60):
    return np.abs(pixels - color).max(axis=2) < tolerance


def find_orange(pixels):
    """Return the mask of lesion contours, whatever gray they are blended with."""
    red, green, blue = np.moveaxis(pixels, 2, 0)
    return (red > green + 15) & (green > blue + 25)


def measure_bounds(mask):
    """Return the (x, y) center and the (width, height) of the bounding box of `mask`."""
    points = np.argwhere(mask)[:, ::-1]
    return (points.min(axis=0) + points.max(axis=0) + 1) / 2, np.ptp(points, axis=0) + 1


def has_horizontal_overflow(page):
    """Return whether the page or any of its tables scrolls horizontally."""
    return page.evaluate(
        "[...document.querySelectorAll('html, .table')].some(node => node.scrollWidth > node.clientWidth)"
    )
