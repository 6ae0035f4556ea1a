"""What a task says about its outputs and its method, for `predict` and the report."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

# Arrays of one length, by name.
Rows = dict[str, np.ndarray]
LATENT_OUTPUTS = ("latents", "embedding")


@dataclass(frozen=True)
class OutputLayout:
    """How `predict` blends, names and writes one session's outputs.

    Attributes:
        inputs: The columns that new data needs, and whether each has a value for every unit.
        names: Of the columns of any output that has as many, unless it is among `numbered` or `own_names`.
        about: Arrays for the .npz file that have no rows, such as unit ids.
        warm_up: A window's first bins, which are only context for the later ones.
        overlap: Bins by which the scored windows overlap, so that `examine` needn't score a bin that has no past.
        carried: The batch's columns that are written beside the outputs.
        by_trial: The outputs that are averaged over each trial, and get a row for each.
        by_bin: False if there are no others.
        finish: Turns blended outputs into the written ones, such as probabilities into labels.
        units: Each output's unit of measurement.
        decodes_targets: The outputs estimate `data.targets`, so `evaluate` tests them against chance.
        representations: The outputs from which `evaluate` tries to decode `data.targets` with a linear model.
    """

    inputs: Mapping[str, bool] = field(default_factory=dict)
    names: Sequence[str] = ()
    numbered: Collection[str] = LATENT_OUTPUTS
    own_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    about: Mapping[str, np.ndarray] = field(default_factory=dict)
    warm_up: int = 0
    overlap: int = 0
    carried: Sequence[str] = ()
    by_trial: Collection[str] = ()
    by_bin: bool = True
    finish: Callable[[Rows], Rows] = dict
    units: Mapping[str, str] = field(default_factory=dict)
    decodes_targets: bool = False
    representations: Sequence[str] = ()

    def column_names(self, output: str, shape: tuple[int, ...]) -> Sequence[object]:
        """For an output whose rows have this shape."""
        if output in self.own_names:
            return self.own_names[output]
        named = shape == (len(self.names),) and output not in self.numbered and not output.startswith("signals/")
        return self.names if named else range(int(np.prod(shape)))


@dataclass(frozen=True)
class Methods:
    """Sentences for a paper's methods, and the works that they cite.

    Attributes:
        scores: By a score's name, a sentence that is used only if the run has that score. `{}` stands for its values.
        baselines: By a baseline's name, a sentence that is used only if it was fitted.
    """

    text: str = ""
    references: Sequence[str] = ()
    scores: Mapping[str, str] = field(default_factory=dict)
    baselines: Mapping[str, str] = field(default_factory=dict)
