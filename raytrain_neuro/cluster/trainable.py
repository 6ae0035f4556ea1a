"""A search trial as Tune sees it. It only relays, so its process loads neither torch nor the data."""

from typing import Any

import ray
from ray import tune

from raytrain_neuro.cluster.switchboard import LOST, Reply

MOST_LOSSES_IN_A_ROW = 3


class LockStepTrial(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        self._switchboard = ray.get_actor(config["switchboard"], namespace=config["namespace"])
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._number, self._furthest, self._losses = new_config["number"], 0.0, 0
        return True

    def step(self) -> Reply:
        while (reply := ray.get(self._switchboard.advance.remote(self._number)))["status"] == LOST:
            self._losses += 1
            # A trial that keeps killing its worker at the same place is at fault itself.
            if self._losses == MOST_LOSSES_IN_A_ROW:
                reply = {"status": "failed", "cause": f"{reply['cause']} ({self._losses} times in a row)"}
                break
        if reply.get("progress", 0) > self._furthest:
            self._furthest, self._losses = reply["progress"], 0
        return {"number": self._number, "done": reply["status"] != "running", **reply}
