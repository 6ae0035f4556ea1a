"""Sends the output of Ray, Optuna and the workers to a file."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path


class _Log(io.TextIOWrapper):
    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):  # A full disk is reported where it matters.
            super().write(text)
        return len(text)


@contextmanager
def output_to(log: Path) -> Iterator[None]:
    # Importing these sets up their loggers, which would undo ours if it came later.
    import optuna  # noqa: F401
    import ray.data
    import ray.train
    import ray.tune  # noqa: F401

    log.parent.mkdir(parents=True, exist_ok=True)
    file = _Log(log.open("ab", buffering=0), "utf-8", write_through=True)
    handler = logging.StreamHandler(file)
    handler.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    names = [name for name in logging.root.manager.loggerDict if name.partition(".")[0] in ("ray", "optuna")]
    loggers = [logger for logger in map(logging.getLogger, names) if logger.handlers]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
    try:
        with file, redirect_stdout(file), redirect_stderr(file):
            yield
    finally:
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
