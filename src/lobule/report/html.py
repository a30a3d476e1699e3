"""Template rendering. Each report is a single file that opens offline."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from lobule.report.credits import describe_model

ASSET_DIRECTORY = Path(__file__).parent / "assets"


def _read_asset(name: str) -> Markup:
    """Read a style sheet or script. As a Jinja include it would take longer to compile than to render."""
    return Markup((ASSET_DIRECTORY / name).read_text("utf-8"))


def format_number(value: float | None, digits: int = 1, unit: str = "") -> str:
    """Return `value` with `digits` decimals and the suffix `unit`, or a dash if it is None."""
    return "–" if value is None else f"{value:z.{digits}f}{unit}"


def quote_css_string(text: str) -> Markup:
    """Return `text` as a CSS string. Every character is escaped, so none can end the string or element."""
    return Markup('"' + "".join(f"\\{ord(character):06x}" for character in text) + '"')


@cache
def _create_environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    # The optimizer takes longer than it saves, as most processes render one report.
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, optimized=False
    )
    environment.globals |= {"read_asset": _read_asset, "describe_model": describe_model}
    environment.filters |= {"number": format_number, "css_string": quote_css_string}
    return environment


def compile_templates(template_name: str) -> None:
    """Compile and cache the report `templates/<template_name>`, with the templates that reports share."""
    for name in (template_name, "page.html", "base.html", "macros.html"):
        _create_environment().get_template(name)


def render_template(template_name: str, **context: Any) -> str:
    """Return the HTML of `templates/<template_name>`, with the variables in `context` escaped."""
    return _create_environment().get_template(template_name).render(**context)
