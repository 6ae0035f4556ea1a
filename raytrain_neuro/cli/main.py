"""The command line: its grammar, the call for each command, and the message and exit status for each error."""

import argparse
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from raytrain_neuro import api
from raytrain_neuro.cli.terminal import make_console, show, show_inspection, show_parts, terminal_progress
from raytrain_neuro.commands.request import FORMATS, LOGGERS
from raytrain_neuro.config import built_in_spaces
from raytrain_neuro.config.keys import parse_assignments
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
    except InterruptedRun as stopped:
        if stopped.run:
            show(stopped.run, make_console())
        return _fail(str(stopped), 128 + stopped.signal)
    except KeyboardInterrupt:
        return _fail("Stopped.", 128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains again as it exits.
        return 128 + signal.SIGPIPE
    except (RunError, OSError) as error:
        return _fail(f"error: {error}", 1)
    return 0


def _fail(message: str, status: int) -> int:
    print(printable(message), file=sys.stderr)
    return status


def _run(command: str, options: dict[str, Any]) -> None:
    console, as_json = make_console(), options.pop("json", False)
    if "overrides" in options:
        options["overrides"] = parse_assignments(options["overrides"])
    if command in ("tune", "train", "evaluate"):
        show(getattr(api, command)(**options, progress=terminal_progress(console)), console)
    elif command == "score":
        from raytrain_neuro.commands.score import score  # It imports torch.

        show(scored := score(**options, progress=terminal_progress(console)), console)
        if (value := scored.validation.get(name := scored.document["score"])) is not None:
            console.print(f"Validation {name}: {value:.4f}")
    elif command == "compare":
        from raytrain_neuro.reports.leaderboard import terminal_output, write_page
        from raytrain_neuro.runs.compare import RunComparison

        comparison = RunComparison(options["runs"])
        page = write_page(comparison, options["out"])
        show_parts([*terminal_output(comparison), f"\nPage: {page}"], console)
    elif command == "inspect":
        logging.basicConfig(format="%(message)s")
        summary = api.inspect(**options)
        print(json.dumps(summary, indent=1)) if as_json else show_inspection(summary, console)
    elif command == "check":
        from raytrain_neuro.commands.check import check_machine  # It imports torch.

        check_machine(options["device"], as_json=as_json)
    else:
        for path in api.predict(**options) if command == "predict" else [api.report(**options)]:
            print(printable(path))


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: object) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(**options, allow_abbrev=False)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="raytrain-neuro", description="Train and tune models of multi-session neural recordings.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *, on_run: bool = False) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        if on_run:
            added.add_argument("run", metavar="RUN", help="a run folder: a path, s3://... or gs://...")
            _trust(added)
        return added

    tune = command("tune", "search a space for the best model")
    _training(tune)
    tune.add_argument(
        "--warm-start", nargs="+", action="extend", metavar="RUN", help="try these runs' best settings first"
    )
    train = command("train", "train one configuration")
    train.add_argument("--from-run", metavar="RUN", help="use this run's winning settings")
    _training(train)

    inspect = command("inspect", "show what would be trained on, without training")
    inspect.add_argument("data", metavar="PATH", nargs="+", help="spike files, folders or globs")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    inspect.add_argument("--plot", metavar="FILE", help="draw the spikes, trials and signals on one time axis")
    _set(inspect)

    evaluate = command("evaluate", "retrain the winner on fresh seeds and score the test split", on_run=True)
    evaluate.add_argument("--seeds", type=int, metavar="N", help="how many (default 5, or 1 or 2 a fold)")
    evaluate.add_argument("--folds", type=int, metavar="K", help="cross-validate over all the data instead")
    evaluate.add_argument(
        "--by", nargs="+", action="extend", metavar="WHAT", help="compare region, time, units or a trial column"
    )
    evaluate.add_argument(
        "--window", type=float, metavar="SECONDS", help="for --by time (default: a quarter of a trial)"
    )
    evaluate.add_argument("--units", type=int, metavar="N", help="for --by region, how many units from each")
    _set(evaluate, "data.targets=NAME also reports how well the model's outputs decode it")
    evaluate.add_argument("--independent-rows", action="store_true", help="let --folds split a plain Task's rows")
    evaluate.add_argument("--runner-up", action="store_true", help="evaluate the second-best trial too")
    _data(evaluate, "the run's recordings, if they have moved")
    _compute(evaluate)

    score = command("score", "score the test split's predictions by a model that was trained anywhere")
    score.add_argument(
        "predictions", metavar="PATH", nargs="+", help="for each seed, a SESSION.npz file or a folder of them"
    )
    score.add_argument("--space", metavar="NAME|FILE", default="decode", help="default: decode")
    _data(score, "files, folders or globs (default: built-in simulated data)")
    _set(score, "as for tune, such as data.targets=position")
    score.add_argument("--out", metavar="DIR", help="a folder, or a run of your own loop (default: runs/score-<time>)")
    score.add_argument("--seconds", type=float, metavar="SECONDS", help="what training took, for compare")

    compare = command("compare", "rank runs by their test scores, and write a page")
    compare.add_argument("runs", metavar="RUN", nargs="+", help="run folders, or folders that score made")
    compare.add_argument("--out", metavar="FILE", default="compare.html", help="default: compare.html")

    predict = command("predict", "write the model's outputs for every bin or sample", on_run=True)
    _data(predict, "recordings of sessions that the run knows (default: the run's own)")
    predict.add_argument("--out", metavar="DIR", help="default: RUN/predictions")
    predict.add_argument("--format", choices=FORMATS, default="npz", help="default: npz, with a Parquet table")
    predict.add_argument("--no-ensemble", dest="ensemble", action="store_false", help="use the best single model")
    predict.add_argument("--baseline", metavar="NAME", help="use this baseline instead, such as kalman")
    predict.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto", help="default: a GPU, if any")
    predict.add_argument("--concurrent", type=int, metavar="N", help="sessions at a time, through Ray (default 1)")
    predict.add_argument("--address", metavar="HOST:PORT", help="spread the sessions over this Ray cluster")
    _set(predict)

    command("report", "write RUN/report.html, and the trials as CSV and Parquet", on_run=True)

    check = command("check", "test and time every task on this machine, without Ray")
    check.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto", help="default: a GPU, if any")
    check.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _training(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--space", metavar="NAME|FILE", help=f"{', '.join(built_in_spaces())}, or a YAML file")
    _data(parser, "files, folders or globs (default: built-in simulated data)")
    parser.add_argument(
        "--out", metavar="DIR", help="the run folder: a path, s3://... or gs://... (default: runs/<space>-<time>)"
    )
    parser.add_argument("--trials", type=int, metavar="N", help="the run's total number of trials")
    parser.add_argument("--time-budget", type=float, metavar="SECONDS", help="wall time for the whole command")
    parser.add_argument(
        "--seed", type=int, metavar="N", help="seeds the training and the search, and not the data or scoring"
    )
    _set(parser)
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, or start it")
    parser.add_argument("--init-from", metavar="RUN", help="start from the shared weights of this run's winner")
    parser.add_argument("--log-to", action="append", choices=LOGGERS, help="also log the trials there")
    _trust(parser)
    _compute(parser)


def _data(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--data", nargs="+", action="extend", metavar="PATH", help=purpose)


def _set(parser: argparse.ArgumentParser, purpose: str = "pin a setting, such as train.epochs=50") -> None:
    parser.add_argument(
        "--set", dest="overrides", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help=purpose
    )


def _trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust", dest="trusted", action="store_true", help="allow importing a run folder's own code")


def _compute(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("compute")
    group.add_argument("--workers", type=int, default=1, metavar="N", help="workers a trial (default 1)")
    group.add_argument("--concurrent", type=int, metavar="N", help="trials at a time (default: what fits)")
    group.add_argument("--threads", type=int, metavar="N", help="threads a worker (default: as many as help)")
    group.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto", help="default: GPUs, if any")
    group.add_argument("--address", metavar="HOST:PORT", help="an existing Ray cluster (default: $RAY_ADDRESS)")
    group.add_argument("--cache-dir", metavar="DIR", help="prepared data, to share between runs (default: RUN/cache)")
    group.add_argument("--temp-dir", metavar="DIR", help="a local Ray's temporary folder")
