"""Write docs/commands.md and docs/python.md from the code. A test checks that they are current."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import typer

import lobule
from lobule.cli.app import create_app

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- `make docs` writes this page from the code. -->"
COMMANDS_INTRODUCTION = """# Commands

`lobule COMMAND --help` prints the same. Messages and progress go to standard error.

| Exit status | Meaning |
|---|---|
| 0 | Success |
| 1 | Some cases failed, are partial or were rejected; or `dataset check` found a serious problem |
| 2 | The input or arguments cannot be used |"""
PYTHON_INTRODUCTION = """# Python

Each name is `lobule.NAME`, and has type annotations. Every option of [a command](commands.md) is a parameter
of its function; `lobule analyze` is `analyze_cohort`, and `read` takes the options for reading MRI. Paths are
strings or `Path`s. A `model` is a bundled name, a directory, or the result of `load_model`. `on_progress` is
called with the completed fraction and a short text. Unusable input raises `lobule.LobuleError`, whose `cause`
says what is wrong and `source` where. [The notebook](tutorials/cohort.ipynb) shows a whole analysis."""
# The methods and properties that belong to the public interface.
PUBLIC_MEMBERS = {
    "Cohort": ("cases", "lesions", "breasts", "radiomics"),
    "Findings": (
        *("warning_codes", "to_dict", "to_dataframe", "plot", "compute_radiomics"),
        *("add_lesion", "remove_lesion", "replace_mask", "save"),
    ),
    "Ftv": ("save",),
    "Grid": ("spacing", "to_patient", "to_index"),
    "Image": ("to_sitk", "to_nibabel", "save"),
    "Model": ("predict",),
    "MriFindings": ("anatomy", "phases"),
    "UltrasoundFindings": ("pixels",),
}
INTERNAL_FIELDS = ("context", "images", "input_paths")


def list_commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the name, such as "dataset check", and the object of each command in `group`."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from list_commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def describe_commands() -> Iterator[str]:
    for name, command in list_commands(typer.main.get_command(create_app())):
        yield f"## {name}"
        yield format_code("text", " ".join(["lobule", name, *command.collect_usage_pieces(None)]))
        text, _, example = inspect.cleandoc(command.help).partition("\n\nExample: ")
        yield text
        if example:
            yield format_code("sh", example)
        yield "\n".join(["| Argument | Meaning |", "|---|---|", *map(format_argument, command.params)])


def format_argument(parameter: Any) -> str:
    is_option = parameter.param_type_name == "option"
    names = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts]) if is_option else ""
    label = f"{names} {parameter.metavar or ''}".strip().replace("|", "/")
    if parameter.required:
        note = " Required." if is_option else ""
    elif parameter.default is True:
        note = " On by default."
    else:
        note = "" if str(parameter.default) in ("None", "False", "") else f" Default: `{parameter.default}`."
    return f"| `{label}` | {parameter.help}{note} |"


def describe_package() -> Iterator[str]:
    members = {name: getattr(lobule, name) for name in lobule.__all__}
    for name, function in members.items():
        if inspect.isfunction(function):
            yield f"## {name}"
            yield from describe_function(f"lobule.{name}", function)
    yield "## Types"
    yield "[The schema](findings.md) gives the results' types, and [Measurements](measurements.md) the rest."
    for name, class_ in members.items():
        if inspect.isclass(class_):
            yield f"### {name}"
            yield from describe_class(class_)


def describe_class(class_: type) -> Iterator[str]:
    # A dataclass without a docstring gets its signature as one.
    if class_.__doc__ and not class_.__doc__.startswith(f"{class_.__name__}("):
        yield from format_docstring(inspect.cleandoc(class_.__doc__))
    public_bases = [base for base in class_.__bases__ if base.__name__ in lobule.__all__]
    yield from (f"A subclass of `{base.__name__}`." for base in public_bases)
    if dataclasses.is_dataclass(class_):
        inherited = [field.name for base in public_bases for field in dataclasses.fields(base)]
        names = [field.name for field in dataclasses.fields(class_)]
        documented = re.findall(r"^ +(\w+): ", class_.__doc__ or "", re.MULTILINE)
        if names := [name for name in names if name not in (*inherited, *documented, *INTERNAL_FIELDS)]:
            yield f"Fields: `{'`, `'.join(names)}`."
    for name in PUBLIC_MEMBERS.get(class_.__name__, ()):
        member = getattr(class_, name)
        if isinstance(member, property | cached_property):
            yield f"`.{name}`: {inspect.getdoc(member)}"
        else:
            yield from describe_function(f"{class_.__name__.lower()}.{name}", member)


def describe_function(name: str, function: Any) -> Iterator[str]:
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(
            annotation=parameter.empty,
            default=... if inspect.isfunction(parameter.default) else parameter.default,
        )
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    call = f"{name}{inspect.Signature(parameters)}".replace("Ellipsis", "...")
    if (return_type := getattr(signature.return_annotation, "__name__", "")) in lobule.__all__:
        call += f" -> {return_type}"
    yield format_code("text", textwrap.fill(call, 90, subsequent_indent="    ", break_on_hyphens=False))
    yield from format_docstring(inspect.getdoc(function) or "")


def format_docstring(docstring: str) -> Iterator[str]:
    """Yield the Markdown blocks of a Google-style docstring."""
    for block in filter(None, docstring.split("\n\n")):
        heading, _, body = block.partition(":\n")
        entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body))]
        if heading in ("Args", "Attributes"):
            rows = ["| `{}` | {} |".format(*entry.replace("|", "/").split(": ", 1)) for entry in entries]
            yield "\n".join(
                [f"| {'Parameter' if heading == 'Args' else 'Attribute'} | Meaning |", "|---|---|", *rows]
            )
        elif heading in ("Returns", "Raises", "Yields"):
            yield f"**{heading}:** {' '.join(entries)}"
        else:
            yield block


def format_code(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"


def render_pages() -> dict[Path, str]:
    """Return the content of each generated page, by path."""
    pages = {
        "commands.md": [COMMANDS_INTRODUCTION, *describe_commands()],
        "python.md": [PYTHON_INTRODUCTION, *describe_package()],
    }
    return {DOCS_DIRECTORY / name: "\n\n".join([*blocks, NOTICE]) + "\n" for name, blocks in pages.items()}


if __name__ == "__main__":
    for path, content in render_pages().items():
        path.write_text(content, encoding="utf-8")
