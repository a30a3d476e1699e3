"""The Python interface against the command line."""

import ast
import inspect
import runpy
from pathlib import Path

import pytest
import typer
from support.pages import ROOT

import lobule
from lobule.cli.app import create_app

list_commands = runpy.run_path(ROOT / "scripts/write_reference.py")["list_commands"]
COMMANDS = dict(list_commands(typer.main.get_command(create_app())))
# The functions that replace a command, where that is not just the one with its name.
FUNCTIONS = {
    "analyze": ["analyze_cohort"],
    "change": ["change", "read"],
    "convert": ["convert", "read"],
    "dataset check": ["check_dataset"],
    "dataset export": ["export_nnunet"],
    "dataset split": ["split_dataset"],
    "demo": ["analyze_cohort"],
    "ftv": ["ftv", "read", "Ftv.save"],
    "inspect": ["read"],
    "models": ["list_models"],
    "recipes": ["read_recipe"],
    "review": ["serve_review"],
}
# The parameters that may stand for an option, besides the one with its name.
ALIASES = {
    "from": {"from_model"},
    "later_voi": {"vois"},
    "output": {"output_directory", "folder"},
    "point": {"points"},
    "role": {"roles"},
    "set": {"overrides"},
    "voi": {"vois"},
}
# `--json` selects what is printed, and `--format` of `dataset export` has one value.
EXEMPT_OPTIONS = {"json", "format"}


def get_parameter_names(dotted_name):
    """Return the parameters of `lobule.NAME` from its source, which needs no extra to be installed."""
    name, _, method = dotted_name.partition(".")
    package = Path(lobule.__file__).parent
    imports = ast.parse((package / "__init__.pyi").read_text()).body
    (module,) = [node.module for node in imports if node.names[0].name == name]
    node = ast.parse((package / f"{module.replace('.', '/')}.py").read_text("utf-8"))
    for part in filter(None, (name, method)):
        node = [child for child in node.body if getattr(child, "name", None) == part][-1]
    assert node.args.kwarg is None, f"{dotted_name} hides its options in **{node.args.kwarg.arg}"
    return {argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_option_is_a_parameter(name):
    functions = FUNCTIONS.get(name, [name.replace("-", "_")])
    parameters = set().union(*map(get_parameter_names, functions))
    options = {
        max(option.opts, key=len).lstrip("-").replace("-", "_")
        for option in COMMANDS[name].params
        if option.param_type_name == "option"
    }
    missing = {option for option in options if not parameters & {option, *ALIASES.get(option, ())}}
    assert missing - EXEMPT_OPTIONS == set()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_printed(run, name):
    result = run(*name.split(), "--help")
    assert (result.status, f"lobule {name}" in result.out) == (0, True)


def test_public_functions_are_documented_and_return_public_types():
    for name in lobule.__all__:
        if inspect.isfunction(function := getattr(lobule, name)):
            assert function.__doc__, name
            return_type = inspect.signature(function).return_annotation
            if inspect.isclass(return_type) and return_type.__module__.startswith("lobule."):
                assert return_type.__name__ in lobule.__all__, name
