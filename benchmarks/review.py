"""The latency of the review page in Chromium: from a click to its mask, and from a key to the next case."""

import argparse
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright
from timing import LOBULE, get_data_directory, unpack_study

from lobule.datasets.manifest import read_manifest

MRI_STUDIES = ("ISPY1_1002", "UCSF-BR-06", "siemens_axial")
# Resolves on the first frame after the page has become idle.
WAIT_SCRIPT = """() => new Promise(function poll(resolve) {
    requestAnimationFrame(() => document.body.ariaBusy === "false" ? resolve() : poll(resolve));
})"""
# The screen position of a point inside the first lesion, or null if the slice has no lesion.
FIND_POINT_SCRIPT = """() => {
    const path = document.querySelector("#stage .lesion");
    if (!path) return null;
    const { x, y, width, height } = path.getBBox();
    const offsets = [0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8];
    const points = offsets.flatMap(u => offsets.map(v => new DOMPoint(x + u * width, y + v * height)));
    const point = points.find(point => path.isPointInFill(point))?.matrixTransform(path.getScreenCTM());
    return point ? [point.x, point.y] : null;
}"""


def time_key(page: Page, key: str) -> float:
    start = time.perf_counter()
    page.keyboard.press(key)
    page.evaluate(WAIT_SCRIPT)
    return time.perf_counter() - start


def time_click(page: Page) -> float | None:
    """Delete the first lesion, and return the seconds that a click takes to outline it again."""
    position = page.evaluate(FIND_POINT_SCRIPT)
    if position is None:
        return None
    time_key(page, "v")
    page.mouse.click(*position)
    time_key(page, "Delete")
    time_key(page, "c")
    start = time.perf_counter()
    page.mouse.click(*position)
    page.evaluate(WAIT_SCRIPT)
    elapsed = time.perf_counter() - start
    return elapsed if page.inner_text("#message") == "Saved." else None


def measure_cohort(page: Page, label: str, inputs: list[Path], directory: Path, viewing_s: float) -> None:
    """Analyze `inputs`, review every case, and print the latencies."""
    subprocess.run([LOBULE, "analyze", *inputs, "-o", directory], stderr=subprocess.DEVNULL, check=True)
    latencies: dict[str, list[float]] = {"click": [], "next case": []}
    with subprocess.Popen([LOBULE, "review", directory], stdout=subprocess.PIPE, text=True) as server:
        try:
            page.goto(server.stdout.readline().strip())
            page.evaluate(WAIT_SCRIPT)
            for index in range(page.locator("#cases option").count()):
                if index:
                    latencies["next case"].append(time_key(page, "a"))
                time.sleep(viewing_s)
                if (elapsed := time_click(page)) is not None:
                    latencies["click"].append(elapsed)
        finally:
            server.terminate()
    for name, values in latencies.items():
        print(
            f"{label}, {name}: median {statistics.median(values):.2f} s, "
            f"max {max(values):.2f} s, n={len(values)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20, help="the number of ultrasound images")
    parser.add_argument("--studies", nargs="*", default=MRI_STUDIES, help="the MRI studies")
    parser.add_argument("--viewing", type=float, default=5, help="seconds on a case before the click")
    options = parser.parse_args()
    rows = list(read_manifest(get_data_directory() / "ultrasound"))
    images = [
        rows[index].paths["image"] for index in np.linspace(0, len(rows) - 1, options.images, dtype=int)
    ]
    with tempfile.TemporaryDirectory() as temporary, sync_playwright() as playwright:
        directory = Path(temporary)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 850})
        measure_cohort(page, "Ultrasound", images, directory / "ultrasound", options.viewing)
        if options.studies:
            studies = [unpack_study(name, directory) for name in options.studies]
            measure_cohort(page, "MRI", studies, directory / "mri", options.viewing)


if __name__ == "__main__":
    main()
