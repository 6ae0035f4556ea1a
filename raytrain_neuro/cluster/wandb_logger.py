"""Logs each trial to Weights & Biases from the driver.

Ray's own logger uses actors. They have their node's variables and home folder, and of the user's settings only the
API key, which they would send to the public service.
"""

import logging
import threading
import time
from queue import SimpleQueue
from typing import Any

import wandb
from ray.air.integrations.wandb import WandbLoggerCallback
from ray.tune.logger import LoggerCallback

from raytrain_neuro.cluster.tuning import NotPickled
from raytrain_neuro.messages import describe

UPLOAD_SECONDS = 60.0


class WandbLogger(NotPickled, LoggerCallback):
    """A thread for each trial, so that a slow server holds up no training."""

    def __init__(self, project: str, group: str, folder: str) -> None:
        self._options: dict[str, Any] = {"project": project, "group": group, "dir": folder}
        self._results: dict[str, SimpleQueue[dict[str, Any] | None]] = {}
        self._threads: list[threading.Thread] = []

    def setup(self, *_: Any, **__: Any) -> None:
        """Raises if there is no login."""
        WandbLoggerCallback(self._options["project"]).setup()

    def log_trial_start(self, trial: Any) -> None:
        if trial.trial_id not in self._results:
            results = self._results[trial.trial_id] = SimpleQueue()
            options = self._options | {"id": trial.trial_id, "name": str(trial), "config": dict(trial.config)}
            self._threads.append(threading.Thread(target=_send, args=(options, results), daemon=True))
            self._threads[-1].start()

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        self.log_trial_start(trial)
        left_out = {"config", "done", "should_checkpoint", *WandbLoggerCallback.AUTO_CONFIG_KEYS}
        self._results[trial.trial_id].put({name: value for name, value in result.items() if name not in left_out})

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
    limit = {"finish_timeout": UPLOAD_SECONDS} if "finish_timeout" in wandb.Settings.model_fields else {}
    try:
        settings = wandb.Settings(silent=True, console="off", **limit)  # type: ignore[arg-type]
        with wandb.init(reinit="create_new", settings=settings, **options) as run:
            while (result := results.get()) is not None:
                run.log(result, step=result.get("training_iteration"))
    except Exception as error:
        logging.getLogger("raytrain_neuro").warning(f"{options['name']} isn't logged to W&B: {describe(error)}")
