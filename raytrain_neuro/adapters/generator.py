"""A lab's own function, which yields its scores after each epoch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, nullcontext
from contextvars import ContextVar
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from raytrain_neuro.adapters.base import Adapter, Reports, with_pickle
from raytrain_neuro.messages import InputError
from raytrain_neuro.training.checkpoint import Weights

_TRIAL: ContextVar["GeneratorLoop | None"] = ContextVar("trial", default=None)


def register_for_checkpointing(model: Any, *state: Any) -> int:
    """Hand over a loop's model, and return the number of epochs that are done: 0, unless the trial was interrupted.

    Call it just before `for epoch in range(done, epochs)`. The best epoch's model is then `run.best_model()`.
    Outside a search it does nothing.

    Args:
        state: The optimiser, the scheduler, and anything else with `state_dict` and `load_state_dict`.
    """
    if lacking := [one for one in state if not hasattr(one, "load_state_dict")]:
        raise InputError(f"register_for_checkpointing: a {type(lacking[0]).__name__} has no `load_state_dict`.")
    return trial.register(model, *state) if (trial := _TRIAL.get()) else 0


class GeneratorLoop(Adapter):
    def __init__(self, call: Callable[[], Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._call, self._registered = call, list[Any]()

    def register(self, model: Any, *state: Any) -> int:
        self._registered = [model.module if isinstance(model, DistributedDataParallel) else model, *state]
        if saved := self.restored():
            for one, its_state in zip(self._registered, saved, strict=True):
                one.load_state_dict(its_state)
            self.restore_random_state()
        return self.epoch

    def reports(self) -> Reports:
        _TRIAL.set(self)
        try:
            made = self._call()
            with closing(made) if hasattr(made, "close") else nullcontext():
                for scores in made if isinstance(made, Iterator) else [made]:
                    self.epoch += self.progress < 1
                    self.progress = self.epoch / (self.config.train.epochs or float("inf"))
                    yield self._checked(scores)
        finally:
            _TRIAL.set(None)

    def _checked(self, scores: Any) -> Mapping[str, Any]:
        if not isinstance(scores, Mapping):
            example = f'yield {{"{self.objective.name}": value}}'
            raise InputError(f"The trainer gave {str(scores)[:60]}, and not its scores. After each epoch: {example}")
        return scores

    def weights(self) -> Weights:
        return with_pickle(self._registered[0]) if self._registered else {}

    def own_state(self) -> Any:
        """An optimiser that wasn't handed over would start afresh, so a model alone can't go on."""
        whole = len(self._registered) > 1 and hasattr(self._registered[0], "load_state_dict")
        return [one.state_dict() for one in self._registered] if whole else None
