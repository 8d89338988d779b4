"""The command line. Each command is the function `command` in the module of its name."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from headrace.cli import interrupts
from headrace.errors import Error, printable, translated

# The summaries stand here so that `headrace --help` imports no command.
COMMANDS = {
    "show": "List a model's signatures, sizes and ops.",
    "run": "Run a model, and summarise or save its outputs.",
    "bench": "Time loading, the first call and later calls.",
    "serve": "Serve a model over REST and gRPC, as TensorFlow Serving does.",
    "optimize": "Write a smaller model that gives the same answers.",
    "explain": "Say what is compiled, what runs on the host, and why.",
    "compile": "Compile a model ahead of time, into a C library.",
    "verify": "Compare with TensorFlow, and find the first node that differs.",
    "cache": "Show or clear the disk cache.",
}

_BROKEN_PIPE = 141  # what shells report for SIGPIPE

# Advice that the library gives in terms of Python.
_AS_OPTIONS = {
    "load with allow_files=[...]": "use --allow-files",
    "by name with model.run": "by name, with --outputs and --input",
    'use backend="reference"': 'use --backend reference (backend="reference" in Python)',
    "tag sets as tags:": "tag sets as --tags:",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"headrace.cli.{cmd_name}").command
        command.help = command.help or COMMANDS[cmd_name]
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="headrace")
def group() -> None:
    """Run TensorFlow models as native code, without TensorFlow."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    sys.exit(_status(list(sys.argv[1:] if arguments is None else arguments)))


def _status(arguments: list[str]) -> int:
    try:
        try:
            with group.make_context("headrace", arguments) as context:
                group.invoke(context)
        finally:
            sys.stdout.flush()
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except BrokenPipeError:
        # Python flushes again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        click.echo(interrupts.MESSAGE, err=True)
        return interrupts.STATUS
    except Exception as error:
        if os.environ.get("HEADRACE_TRACEBACK"):
            raise
        click.echo(printable(_message(error), keep="\n"), err=True)
        return 1
    return 0


def _message(error: Exception) -> str:
    if isinstance(error, Error):
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == Error.__module__)
        text = str(error)
        for phrase, option in _AS_OPTIONS.items():
            text = text.replace(phrase, option)
        return f"{public.__name__}: {text}"
    if isinstance(error, MemoryError | RecursionError):
        return _message(translated(error))
    if isinstance(error, OSError):
        return f"Error: {error}"
    advice = "To see where, set HEADRACE_TRACEBACK=1."
    return f"InternalError: {type(error).__name__}: {error}\n{advice}"
