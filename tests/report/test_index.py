import cv2
import numpy as np
from support.browser import (
    MARKUP,
    PHONE_VIEWPORT,
    has_horizontal_overflow,
)
from support.report_cases import (
    create_mri_case,
)

from lobule.io.tables.reader import read_table
from lobule.io.tables.writer import write_table
from lobule.report.index import render_index, summarize_cohort
from lobule.report.mri import render_mri


def create_row(case, status="ok", **cells):
    return {"case": case, "status": status, "modality": "ultrasound", "unit": "mm", **cells}


def write_thumbnails(directory, names):
    paths = [directory / name / "thumbnail.jpg" for name in names]
    for path in paths:
        path.parent.mkdir()
        path.write_bytes(cv2.imencode(".jpg", np.zeros((8, 8), np.uint8))[1].tobytes())
    return paths


def get_case_names(page):
    return page.locator("td.name").all_inner_texts()


def test_index_orders_doubtful_cases_first_and_sorts_columns(open_page, tmp_path):
    rows = [
        create_row("clean", largest_long_axis=9.5, supplied="lesions", patient="Dulcinea"),
        create_row("common-10", largest_long_axis=100.0, warnings="Sizes are in pixels.", unit="px"),
        create_row("common-9", largest_long_axis=None, warnings="Sizes are in pixels."),
        create_row("rare", largest_long_axis=31.0, warnings="Lesion 1 reaches the edge."),
        create_row("doppler", flags="doppler", warnings="Doppler."),
        create_row("half", "partial"),
        create_row("broken", "failed", error="cannot be read"),
    ]
    write_table(tmp_path / "cohort.csv", rows)
    html = render_index(rows)
    assert html == render_index([cells for _, cells in read_table(tmp_path / "cohort.csv", key="case")])
    assert "Dulcinea" not in html

    page = open_page(html, write_thumbnails(tmp_path, [row["case"] for row in rows[:-1]]))
    assert get_case_names(page) == ["broken", "half", "doppler", "rare", "common-10", "common-9", "clean"]
    assert page.locator("tbody tr").first.locator("a").count() == 0
    assert page.locator("td.notes").last.inner_text() == "Supplied or edited by the user: lesions."
    page.get_by_role("button", name="Case").click()
    assert get_case_names(page)[1:4] == ["clean", "common-9", "common-10"]
    page.get_by_role("button", name="Largest").click()
    assert get_case_names(page)[:3] == ["clean", "rare", "common-10"]
    page.get_by_role("button", name="Largest").click()
    assert get_case_names(page)[:3] == ["rare", "clean", "common-10"]  # pixels never rank among millimetres
    page.set_viewport_size(PHONE_VIEWPORT)
    assert not has_horizontal_overflow(page)


def test_index_escapes_names_and_links_to_their_directories(open_page, tmp_path):
    directory_names = ["=1+1", "a #b&c%20é", "<img src=x onerror=alert(1)>", "javascript:alert(1)"]
    rows = [
        create_row(MARKUP, "failed", error=MARKUP),
        create_row("'=1+1"),
        *map(create_row, directory_names[1:]),
    ]
    page = open_page(render_index(rows), write_thumbnails(tmp_path, directory_names))
    assert get_case_names(page) == [MARKUP, *directory_names]
    assert page.locator(".injected").count() == 0
    page.wait_for_function("[...document.images].every(image => image.naturalWidth === 8)")
    links = page.locator("td.name a").evaluate_all("links => links.map(link => link.href)")
    assert links == [(tmp_path / name / "report.html").as_uri() for name in directory_names]


def test_index_pages_and_searches_10000_cases(open_page):
    page = open_page(render_index([create_row(f"case-{number}", "failed") for number in range(10_000)]))
    assert (len(get_case_names(page)), page.inner_text("#range")) == (100, "1–100 of 10000")
    page.click("#next")
    assert get_case_names(page)[0] == "case-100"
    page.fill("#search", "CASE-999")
    assert len(get_case_names(page)) == 11 and page.is_disabled("#next")
    page.fill("#search", "nothing")
    assert page.inner_text("#range") == "No cases"


def test_summarize_cohort_ignores_warning_that_all_cases_have():
    common = "The file gives no pixel size, so sizes are in pixels."
    summary = summarize_cohort(
        [
            create_row("confident", warnings=common, index_lesion_confidence=0.9),
            create_row("uncertain", warnings=common, index_lesion_confidence=0.4),
            create_row("edge", warnings=f"{common} Lesion 1 reaches the edge.", index_lesion_confidence=0.9),
            *(
                create_row(f"mri-{index}", modality="mri", flags="unknown_timing", index_lesion_confidence=1)
                for index in range(4)
            ),
        ]
    )
    assert [(case["name"], case["state"], case["notes"]) for case in summary.cases[:3]] == [
        ("edge", "warning", "Lesion 1 reaches the edge."),
        ("uncertain", "ok", ""),
        ("confident", "ok", ""),
    ]
    assert [(warning.text, warning.case_count) for warning in summary.common_warnings] == [(common, 3)]


def test_report_links_follow_persistent_sort_of_index(open_page, tmp_path):
    densities = {"a": 30, "b #1%": 10, "c": 20}
    rows = [create_row(name, modality="mri", left_density_percent=value) for name, value in densities.items()]
    paths = write_thumbnails(tmp_path, densities)
    html = render_mri(*create_mri_case(phases=0)).replace(
        '<script type="module">', '<script type="text/plain">'
    )
    for name in densities:
        paths.append(tmp_path / name / "report.html")
        paths[-1].write_text(html, "utf-8")
    page = open_page(render_index(rows), paths)
    page.get_by_role("button", name="Density L").click()
    assert page.locator("td.densityLeft").all_inner_texts() == ["10.0%", "20.0%", "30.0%"]
    page.get_by_role("link", name="b #1%").click()
    page.get_by_role("link", name="Next case").click()
    page.wait_for_url("**/c/report.html")
    page.get_by_role("link", name="All cases").click()
    page.wait_for_selector("td.name")
    assert get_case_names(page) == ["b #1%", "c", "a"]
