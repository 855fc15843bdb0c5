"""The command line. Nothing here imports torch until a command runs, so that --help answers at once."""

import io
import logging
import os
import sys
from typing import Any

import typer

from ringattn.cli import bench, demo, evaluate, generate, plan, prefill, serve
from ringattn.cli.options import Command, expand_options
from ringattn.cli.terminal import harmless
from ringattn.errors import InputError, PeerError, RequestError, RingError

_UsageError: Any = typer.BadParameter.__base__  # it has no public name in every version of typer


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Exact long-context inference with the KV cache sharded over a ring of ranks.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (
        generate.generate,
        prefill.prefill,
        serve.serve,
        plan.plan,
        bench.bench,
        evaluate.rope,
        demo.demo,
    ):
        app.command(cls=Command)(expand_options(command))
    checks = typer.Typer(
        help="Check whether a long context really works.", no_args_is_help=True, rich_markup_mode=None
    )
    for check in (evaluate.needle, evaluate.perplexity, evaluate.compare):
        checks.command(cls=Command)(expand_options(check))
    app.add_typer(checks, name="eval")
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer may hold what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    speaks = os.environ.get("RANK", "0") == "0"
    log = logging.getLogger("ringattn")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO if speaks else logging.ERROR)
    log.propagate = False
    try:
        status = build_app()(prog_name="ringattn", standalone_mode=False)
    except (InputError, _UsageError) as error:
        # Under torchrun every rank finds the same mistake. If the others failed too, the launcher
        # might end rank 0 before it has spoken.
        if os.environ.get("LOCAL_RANK", "0") != "0":
            sys.exit(0)
        _fail(error, 2)
    except PeerError as error:
        _fail(error if speaks else None, 1)
    except (RequestError, RingError) as error:
        _fail(error, 1)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    sys.exit(status)


def _fail(error: Exception | None, status: int) -> None:
    if isinstance(error, _UsageError):
        error.show()
    elif error:
        print(harmless(f"Error: {error}", sys.stderr), file=sys.stderr)
    sys.exit(status)
