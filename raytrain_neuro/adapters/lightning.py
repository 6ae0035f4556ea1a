"""A LightningModule under its own Trainer, from either `lightning.pytorch` or `pytorch_lightning`."""

import importlib
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from types import ModuleType
from typing import Any, ClassVar

import torch

from raytrain_neuro.adapters.base import Adapter, OwnLoopConfig, Reports, with_pickle
from raytrain_neuro.adapters.lightning_data import check_batch_size, fit_arguments, split_arguments
from raytrain_neuro.messages import InputError
from raytrain_neuro.training.checkpoint import Weights
from raytrain_neuro.training.plugins import own_copy, resolved

# The runner decides these, through `workers`, `device` and `train.epochs`.
RUNNERS_OWN = ("accelerator", "devices", "num_nodes", "strategy", "max_epochs")
# Stands for the checkpoint that is handed to the runner, and never written to a file.
IN_MEMORY = "raytrain-neuro-checkpoint"


class LightningConfig(OwnLoopConfig):
    used: ClassVar[tuple[str, ...]] = (*OwnLoopConfig.used, "train.batch_size")


def package_of(cls: type) -> ModuleType | None:
    """The Lightning that a class is a LightningModule of."""
    home = next((base.__module__ for base in cls.__mro__[::-1] if base.__name__ == "LightningModule"), None)
    return importlib.import_module(home.partition(".core.")[0]) if home else None


def trained_module(
    build: Callable[..., Any], arguments: Mapping[str, Any], batch_size: int | None, weights: Weights
) -> Any:
    with torch.random.fork_rng(devices=[]):
        module = own_copy(build(**resolved(split_arguments(build, arguments, batch_size)[0])))
    module.load_state_dict(weights, strict=module.strict_loading)
    return module.eval()


class _Ended(BaseException):
    """Leaves `Trainer.fit` when the trial is pruned or interrupted."""


class LightningFit(Adapter):
    """`Trainer.fit` can't yield, so it runs in a thread, which waits at each report until the next is asked for."""

    def __init__(self, build: Callable[..., Any], data: Any, arguments: Mapping[str, Any], *more: Any) -> None:
        super().__init__(*more)
        self._build, self._data, self._arguments = build, data, arguments
        self._reported: SimpleQueue[Any] = SimpleQueue()
        self._go_on: SimpleQueue[bool] = SimpleQueue()
        self._validated = self._between_epochs = False
        self._validated_weights: Weights | None = None
        self.checkpoint: Any = None

    def reports(self) -> Reports:
        self.thread = threading.Thread(target=self._fit, args=[torch.get_num_threads()], daemon=True)
        self.thread.start()
        try:
            while (scores := self._reported.get()) is not None:
                if isinstance(scores, BaseException):
                    raise scores
                yield scores
                self._go_on.put(True)
        finally:
            self._go_on.put(False)
            self.thread.join()

    def _fit(self, threads: int) -> None:
        try:
            torch.set_num_threads(threads)
            os.environ["PL_GLOBAL_SEED"] = str(self.config.train.seed % 2**32)  # As `seed_everything` does.
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            for_module, for_data, for_trainer = split_arguments(
                self._build, self._arguments, self.config.train.batch_size
            )
            self._module = self._build(**for_module)
            if not (lightning := package_of(type(self._module))):
                raise InputError(f"model gave a {type(self._module).__name__}, and no LightningModule. Set `task`.")
            self._built = set(self._module.state_dict())
            data = fit_arguments(self._data, for_data, for_module)
            self._batch_size = for_data.get("batch_size")
            with tempfile.TemporaryDirectory(prefix="raytrain-neuro-") as folder:
                self._trainer = _trainer(lightning, self, folder, for_trainer)
                self.checkpoint = self.restored()
                self._trainer.fit(self._module, **data, ckpt_path=IN_MEMORY if self.checkpoint else None)
            self._reported.put(None)
        except BaseException as error:
            self._reported.put(error)

    def validation_began(self) -> None:
        """A callback may have swapped in an average of the weights, until the validation ends."""
        if self.is_main and not self._trainer.sanity_checking:
            self._validated_weights = None
            self._validated_weights = self.weights()

    def validation_ended(self) -> None:
        """One at the end of an epoch is reported with it, when the epoch's own metrics are there too."""
        self._validated = not self._trainer.sanity_checking
        if self._validated and not self._trainer.is_last_batch:
            self._report(between_epochs=False)

    def epoch_ended(self) -> None:
        if self.collective.ranks == 1:
            check_batch_size(self._trainer.train_dataloader, self._batch_size)
        self._report(between_epochs=True)

    def _report(self, *, between_epochs: bool) -> None:
        trainer, scores = self._trainer, dict(self._trainer.callback_metrics)
        if trainer.enable_validation and not self._validated:  # Lightning still has those of earlier weights.
            scores.pop(self.objective.name, None)
        self.epoch, self._between_epochs, self._validated = trainer.current_epoch + 1, between_epochs, False
        by_epochs = self.epoch / trainer.max_epochs if between_epochs and trainer.max_epochs > 0 else 0
        by_steps = trainer.global_step / trainer.max_steps if trainer.max_steps > 0 else 0
        if not between_epochs and trainer.max_epochs > 0:
            share = (trainer.fit_loop.epoch_loop.batch_idx + 1) / trainer.num_training_batches
            by_epochs = (trainer.current_epoch + share) / trainer.max_epochs
        # Lightning may validate once more after its last step, so only an epoch's end is the trial's.
        self.progress = min(max(by_epochs, by_steps), 1 if between_epochs else 1 - 1e-9)
        self._reported.put(scores)
        if not self._go_on.get():
            raise _Ended

    def weights(self) -> Weights:
        if self._validated_weights:
            return self._validated_weights
        # Layers that were made in `setup` can't be made again without the Trainer and its data.
        if set(state := self._module.state_dict()) != self._built:
            return with_pickle(self._module)
        return {name: one.detach().to("cpu", copy=True) if torch.is_tensor(one) else one for name, one in state.items()}

    def own_state(self) -> Any:
        """Lightning can't go back to the middle of an ordinary DataLoader."""
        if not self._between_epochs:
            return None
        self._trainer.save_checkpoint(IN_MEMORY, weights_only=False)
        # The arguments are given again, and may be large.
        return {name: one for name, one in (self.checkpoint or {}).items() if "hyper_parameters" not in name}


def _trainer(lightning: Any, trial: LightningFit, folder: str, given: Mapping[str, Any]) -> Any:
    """Its parts derive from Lightning's classes, which can be imported only now."""
    device, ranks, rank = trial.device, trial.collective.ranks, trial.collective.rank
    environments: Any = importlib.import_module(f"{lightning.__name__}.plugins.environments")

    class Reporter(lightning.callbacks.Checkpoint):  # These run last, after the module has logged its epoch.
        def on_load_checkpoint(self, *_: Any) -> None:
            trial.restore_random_state()

        def on_validation_batch_end(
            self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int, dataloader_idx: int = 0
        ) -> None:
            if not index and not dataloader_idx:
                trial.validation_began()

        def on_validation_end(self, *_: Any) -> None:
            trial.validation_ended()

        def on_train_epoch_end(self, *_: Any) -> None:
            trial.epoch_ended()

    class Checkpoints(lightning.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint: Any, path: Any, *more: Any, **named: Any) -> None:
            if str(path) == IN_MEMORY:
                trial.checkpoint = checkpoint
            else:
                super().save_checkpoint(checkpoint, path, *more, **named)

        def load_checkpoint(self, path: Any, *more: Any, **named: Any) -> Any:
            return trial.checkpoint if str(path) == IN_MEMORY else super().load_checkpoint(path, *more, **named)

    class Logger(lightning.loggers.TensorBoardLogger):
        def log_hyperparams(self, *_: Any, **__: Any) -> None:
            """The run has them, and writing an array as YAML takes minutes."""

    class Workers(environments.LightningEnvironment):
        """Ray has started them, perhaps unevenly over the nodes, and they have their process group."""

        main_port = 0  # Lightning would open one on every interface, to see that it is free.

        def global_rank(self) -> int:
            return rank

        def world_size(self) -> int:
            return ranks

    class Distributed(lightning.strategies.DDPStrategy):
        root_device = device
        distributed_sampler_kwargs: ClassVar[dict[str, int]] = {"num_replicas": ranks, "rank": rank}

    def as_list(name: str) -> list[Any]:
        return list(one) if isinstance(one := given.get(name) or [], list | tuple) else [one]

    options = {"default_root_dir": folder, "logger": Logger(folder), "enable_progress_bar": False}
    options |= {"enable_model_summary": False, **given}
    options |= {"callbacks": [*as_list("callbacks"), Reporter()], "enable_checkpointing": True}
    options |= {"plugins": [*as_list("plugins"), Checkpoints(), Workers()]}
    return lightning.Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        strategy=Distributed(find_unused_parameters=True) if ranks > 1 else "auto",
        max_epochs=trial.config.train.epochs or -1,
        **options,
    )
