import pytest
from support.browser import browser, context  # noqa: F401


@pytest.fixture
def open_page(context, tmp_path):  # noqa: F811
    """Open HTML from disk. An error, a dialog or a request outside `allowed_paths` fails the test."""
    problems = []

    def open_page(html, allowed_paths=(), init_script=None):
        path = tmp_path / "index.html"
        path.write_bytes(html.encode(errors="replace"))
        allowed_urls = {allowed_path.as_uri() for allowed_path in (path, *allowed_paths)}

        def check_request(request):
            if request.url not in allowed_urls and not request.url.startswith("data:"):
                problems.append(request.url)

        page = context.new_page()
        page.on("request", check_request)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        if init_script:
            page.add_init_script(init_script)
        page.goto(path.as_uri())
        return page

    yield open_page
    assert not problems
