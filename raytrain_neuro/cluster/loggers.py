"""Ray's own loggers, for `--log-to`."""

import os
from typing import Any

from raytrain_neuro.errors import InputError
from raytrain_neuro.results.folder import RunFolder


def logger_for(name: str, folder: RunFolder) -> Any:
    """Each takes its server and its login from its usual variables."""
    if name == "mlflow":
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", folder.path.name)
        logger = MLflowLoggerCallback(experiment_name=experiment, tags={"run_folder": str(folder.path)})
    else:
        from ray.air.integrations.wandb import WandbLoggerCallback

        # It logs from actors, which have the node's environment and not this shell's.
        passed = {
            key: os.environ[f"WANDB_{key.upper()}"]
            for key in ("mode", "entity")
            if f"WANDB_{key.upper()}" in os.environ
        }
        logger = WandbLoggerCallback(
            project=os.environ.get("WANDB_PROJECT", "raytrain-neuro"),
            group=folder.path.name,
            dir=os.environ.get("WANDB_DIR", str(folder.logs.local)),
            upload_timeout=60,
            **passed,
        )
    try:
        logger.setup()  # Now, so that a missing login is known before the data is prepared.
    except Exception as error:
        raise InputError(f"--log-to {name}: {error}") from error
    return logger
