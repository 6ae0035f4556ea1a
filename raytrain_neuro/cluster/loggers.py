"""The loggers of `--log-to`."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ray.tune.logger import LoggerCallback

from raytrain_neuro.cluster.environment import job_working_folder
from raytrain_neuro.cluster.tuning import NotPickled
from raytrain_neuro.messages import InputError, describe, warn
from raytrain_neuro.runs.folder import RunFolder


def logger_for(name: str, folder: RunFolder) -> Any:
    """Both work in this process, so each takes its server and its login from the user's own variables and files."""
    if name == "mlflow":
        logger: Any = MlflowLogger(os.environ.get("MLFLOW_EXPERIMENT_NAME", folder.path.name), str(folder.path))
    else:
        project = os.environ.get("WANDB_PROJECT", "raytrain-neuro")
        group = os.environ.get("WANDB_RUN_GROUP", folder.path.name)
        logger = WandbLogger(project, group, os.environ.get("WANDB_DIR", str(folder.logs.local)))
    try:
        logger.setup()  # Now, so that a missing login is known before the data is prepared.
    except Exception as error:
        raise InputError(f"--log-to {name}: {error}") from error
    return logger


UPLOAD_SECONDS = 60.0


class MlflowLogger(NotPickled, LoggerCallback):
    """Ray's logger, in a thread of its own, so that a server that is slow or down costs only its own records."""

    def __init__(self, experiment: str, run_folder: str) -> None:
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        if not (store := os.environ.get("MLFLOW_TRACKING_URI")) and job_working_folder():
            (file := Path.home() / "raytrain-neuro/mlflow.db").parent.mkdir(exist_ok=True)
            store = f"sqlite:///{file}"
            warn(f"A job's working folder is deleted after it, so MLflow's database is {file}.")
        self._logger = MLflowLoggerCallback(store, experiment_name=experiment, tags={"run_folder": run_folder})
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def setup(self, *_: Any, **__: Any) -> None:
        if not self._thread:
            self._logger.setup()
            self._thread = threading.Thread(target=self._send, daemon=True)
            self._thread.start()

    def _send(self) -> None:
        warned = False
        while call := self._calls.get():
            try:
                call()
            except Exception as error:
                if not warned:
                    warn(f"Some scores aren't logged to MLflow, and the search goes on: {describe(error)[:200]}")
                warned = True

    def log_trial_start(self, trial: Any) -> None:
        self._calls.put(partial(self._logger.log_trial_start, trial))

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        self._calls.put(partial(self._logger.log_trial_result, iteration, trial, dict(result)))

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        self._calls.put(partial(self._logger.log_trial_end, trial, failed))

    def on_experiment_end(self, trials: Any, **_: Any) -> None:
        self._calls.put(None)
        if self._thread:
            self._thread.join(UPLOAD_SECONDS)


class WandbLogger(NotPickled, LoggerCallback):
    """Logs from the driver, with a thread for each trial, so that a slow server holds up no training.

    Ray's own logger uses actors. They have their node's variables and home folder, and of the user's settings only the
    API key, which they would send to the public service.
    """

    def __init__(self, project: str, group: str, folder: str) -> None:
        self._options: dict[str, Any] = {"project": project, "group": group, "dir": folder}
        self._results: dict[str, SimpleQueue[dict[str, Any] | None]] = {}
        self._threads: list[threading.Thread] = []

    def setup(self, *_: Any, **__: Any) -> None:
        """Raises if there is no login."""
        from ray.air.integrations.wandb import WandbLoggerCallback  # This imports wandb, which takes a second.

        WandbLoggerCallback(self._options["project"]).setup()
        self._left_out = {"config", "done", "should_checkpoint", *WandbLoggerCallback.AUTO_CONFIG_KEYS}

    def log_trial_start(self, trial: Any) -> None:
        if trial.trial_id not in self._results:
            results = self._results[trial.trial_id] = SimpleQueue()
            options = self._options | {"id": trial.trial_id, "name": str(trial), "config": dict(trial.config)}
            self._threads.append(threading.Thread(target=_send, args=(options, results), daemon=True))
            self._threads[-1].start()

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        self.log_trial_start(trial)
        self._results[trial.trial_id].put({name: value for name, value in result.items() if name not in self._left_out})

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        if results := self._results.pop(trial.trial_id, None):
            results.put(None)

    def on_experiment_end(self, trials: Any, **_: Any) -> None:
        for trial in trials:
            self.log_trial_end(trial)
        end = time.monotonic() + UPLOAD_SECONDS
        for thread in self._threads:
            thread.join(max(0, end - time.monotonic()))


def _send(options: dict[str, Any], results: "SimpleQueue[dict[str, Any] | None]") -> None:
    import wandb

    limit = {"finish_timeout": UPLOAD_SECONDS} if "finish_timeout" in wandb.Settings.model_fields else {}
    try:
        settings = wandb.Settings(silent=True, console="off", **limit)  # type: ignore[arg-type]
        with wandb.init(reinit="create_new", settings=settings, **options) as run:
            while (result := results.get()) is not None:
                run.log(result, step=result.get("training_iteration"))
    except Exception as error:
        warn(f"{options['name']} isn't logged to W&B: {describe(error)}")
