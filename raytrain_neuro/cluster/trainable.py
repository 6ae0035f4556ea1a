"""A search trial as Tune sees it: its config is the searched values, and its result the validation row."""

import pickle
from typing import Any

import ray
from ray import tune


class TrialTrainable(tune.Trainable):
    """It borrows its workers from the pool, so its own process loads neither torch nor the data."""

    def setup(self, config: dict[str, Any], pool: Any = None) -> None:
        self._pool, self._handle = pool, pickle.dumps(ray.get_runtime_context().current_actor)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        result = ray.get(self._pool.train.remote(self.trial_id, self.config, self._handle))
        return result | {"done": result["status"] != "running"}
