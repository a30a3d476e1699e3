"""The `lobule` command. Each subcommand imports its implementation when called, to keep start-up short."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from lobule.cli.console import configure_streams, print_message
from lobule.cli.ftv import FtvCommand
from lobule.cli.options import Command, CoordinateCommand
from lobule.core.errors import LobuleError
from lobule.core.version import __version__

COMMAND_CLASSES = {"analyze": CoordinateCommand, "ftv": FtvCommand}
# Each name is a function or a Typer group, in the module of the same name.
COMMAND_NAMES = (
    *("demo", "analyze", "review", "export_reviewed", "inspect", "convert", "ftv", "change", "send"),
    *("predict", "evaluate", "train", "compare", "explain"),
    *("simulate", "dataset", "models", "recipes", "import_nnunet"),
)


def create_app(command_names: Sequence[str] = COMMAND_NAMES) -> typer.Typer:
    """Create the command line with the subcommands `command_names`."""
    app = typer.Typer(
        callback=_parse_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        epilog="Start with `lobule demo`. `lobule COMMAND --help` gives a command's options.",
    )
    for name in command_names:
        command = getattr(import_module(f"lobule.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            # An explicit short_help is wrapped in the command list; a derived one is truncated.
            summary = command.__doc__.splitlines()[0]
            app.command(cls=COMMAND_CLASSES.get(name, Command), short_help=summary)(command)
    return app


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Segment and measure lesions in breast images. For research use only."""
    gc.enable()  # `run_process` disables it until a command starts.


def main(arguments: list[str] | None = None) -> None:
    """Run the command line with `arguments` (default: `sys.argv`), and exit with its status."""
    configure_streams()
    # Lobule runs a thread on each core, so OpenBLAS threads would only oversubscribe them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Pydantic would read the metadata of every installed package, in search of plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    argv = sys.argv[1:] if arguments is None else arguments
    requested_names = [name for name in COMMAND_NAMES if argv[:1] == [name.replace("_", "-")]]
    try:
        create_app(requested_names or COMMAND_NAMES)(arguments, prog_name="lobule")
    except (LobuleError, OSError) as error:
        print_message(f"error: {error}")
        sys.exit(2)


def run_process() -> None:
    """Run `main` as a whole process, which ends without the slow teardown of every module and session."""
    status: object = None

    def exit_process() -> None:
        # If a stream is missing or broken, the normal shutdown handles it.
        with suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
            if isinstance(status, int):
                os._exit(status)

    # `exit_process` runs after threads are joined, and after the exit handlers that the command registers.
    atexit.register(exit_process)
    gc.disable()
    try:
        main()
    except SystemExit as system_exit:
        status = system_exit.code
        raise
