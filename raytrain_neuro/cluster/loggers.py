"""The loggers of `--log-to`."""

import os
from typing import Any

from raytrain_neuro.messages import InputError
from raytrain_neuro.runs.folder import RunFolder


def logger_for(name: str, folder: RunFolder) -> Any:
    """Both work in this process, so each takes its server and its login from the user's own variables and files."""
    if name == "mlflow":
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", folder.path.name)
        logger: Any = MLflowLoggerCallback(experiment_name=experiment, tags={"run_folder": str(folder.path)})
    else:
        from raytrain_neuro.cluster.wandb_logger import WandbLogger

        project = os.environ.get("WANDB_PROJECT", "raytrain-neuro")
        group = os.environ.get("WANDB_RUN_GROUP", folder.path.name)
        logger = WandbLogger(project, group, os.environ.get("WANDB_DIR", str(folder.logs.local)))
    try:
        logger.setup()  # Now, so that a missing login is known before the data is prepared.
    except Exception as error:
        raise InputError(f"--log-to {name}: {error}") from error
    return logger
