"""Runs a command, and turns its errors into a message and an exit status."""

import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from raytrain_neuro import api
from raytrain_neuro.cli.arguments import build_parser
from raytrain_neuro.cli.live import make_console, terminal_progress
from raytrain_neuro.messages import InputError, InterruptedRun, RunError, printable
from raytrain_neuro.search.stopping import exit_when_stuck


def run_program(*command: str) -> NoReturn:
    """The entry point of a process that does nothing else."""
    import raytrain_neuro.cluster.collector  # noqa: F401

    status = main([*command, *sys.argv[1:]], owns_process=True)
    gc.freeze()  # Collecting torch's and Ray's objects would delay the exit by seconds.
    sys.exit(status)


def main(arguments: Sequence[str] | None = None, *, owns_process: bool = False) -> int:
    try:
        options = vars(build_parser().parse_args(arguments))
        if owns_process:
            exit_when_stuck(options.get("time_budget"))
        _run(options.pop("command"), options)
    except InputError as error:
        return _fail(f"error: {error}", 2)
    except RunError as error:
        return _fail(f"error: {error}", 1)
    except InterruptedRun as stopped:
        from raytrain_neuro.cli.output import show_run

        if stopped.run:
            show_run(stopped.run, make_console())
        return _fail(str(stopped), 128 + stopped.signal)
    except KeyboardInterrupt:
        return _fail("Stopped.", 128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains again as it exits.
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _fail(f"error: {error}", 1)
    return 0


def _fail(message: str, status: int) -> int:
    print(printable(message), file=sys.stderr)
    return status


def _run(command: str, options: dict[str, Any]) -> None:
    console = make_console()
    if "overrides" in options:
        from raytrain_neuro.config.keys import parse_assignments

        options["overrides"] = parse_assignments(options["overrides"])
    if command in ("tune", "train"):
        run = getattr(api, command)(**options, progress=terminal_progress(console))
        from raytrain_neuro.cli.output import show_run

        show_run(run, console)
    elif command == "evaluate":
        evaluation = api.evaluate(**options, progress=terminal_progress(console))
        from raytrain_neuro.cli.output import show_evaluation

        show_evaluation(evaluation, console)
    elif command == "inspect":
        from raytrain_neuro.cli.inspection import show_inspection

        logging.basicConfig(format="%(message)s")
        summary = api.inspect(options["data"], overrides=options["overrides"], plot=options["plot"])
        print(json.dumps(summary, indent=1)) if options["json"] else show_inspection(summary, console)
    elif command == "check":
        from raytrain_neuro.cli.check import run_check

        run_check(options["device"], console, as_json=options["json"])
    elif command == "predict":
        for path in api.predict(**options):
            print(printable(path))
    else:
        print(printable(api.report(**options)))
