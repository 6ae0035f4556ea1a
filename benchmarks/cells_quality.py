"""The autoencoder on the test cells: its likelihood, its cell-type accuracy and its batch mixing, with baselines.

    python benchmarks/cells_quality.py RUN              # a finished run's winner
    python benchmarks/cells_quality.py --data PATH      # the space's defaults, trained here without Ray

The same settings are trained again without the discriminator. A held-out cell's type is the vote of the 10 nearest
training cells of its session, and its mixing is counted over the 30 nearest. The principal components are those of the
encoder's own levels, fitted to the training cells, either centred or standardised: whichever is more accurate on the
validation cells.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from neighbours import batch_mixing, nearest, neighbour_accuracy
from sklearn.decomposition import PCA
from snn_quality import trained

from raytrain_neuro.data.cells import CellInfo, modality_column
from raytrain_neuro.tasks.cells.levels import Measured
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.loop import Loop

VOTERS, NEIGHBOURS = 10, 30


def neighbour_scores(embed, train, held):
    """Cell-type accuracy and batch mixing. Each is NaN where the labels can't give it."""
    rows = nearest(embed(train), embed(held), NEIGHBOURS)
    typed, batched = "cell_type" in train, len(set(train["batch"])) > 1
    return (
        neighbour_accuracy(train["cell_type"][rows[:, :VOTERS]], held["cell_type"]) if typed else np.nan,
        batch_mixing(train["batch"][rows], held["batch"], train["batch"]) if batched else np.nan,
    )


def principal_components(session, size, train, val):
    def levels(rows):
        parts = [
            Measured.whole(torch.from_numpy(rows[modality_column(name)]).double(), about["counts"]).levels()
            for name, about in CellInfo(session.info).modalities.items()
        ]
        return torch.cat(parts, 1).numpy()

    def fitted(scale):
        scaled = levels(train) / scale
        components = PCA(min(size, *scaled.shape), random_state=0).fit(scaled)
        return lambda rows: components.transform(levels(rows) / scale)

    spread = levels(train).std(0)
    candidates = [fitted(1), fitted(np.where(spread > 0, spread, 1))]
    return max(candidates, key=lambda embed: neighbour_scores(embed, train, val)[0])


def session_scores(task, models, data, split):
    """By model: log-likelihood, accuracy and mixing."""
    session, exam = data.session, Exam(task, [data], split)
    train, val, held = (data.read(name) for name in ("train", "val", split))

    def likelihood(model):
        return exam.score(model).overall.get("log_likelihood", np.nan)

    def embedding(model):
        return lambda rows: task.fitted(model).predict(
            {name: rows[modality_column(name)] for name in CellInfo(session.info).modalities}, session=session.id
        )

    scores = {name: (likelihood(one), *neighbour_scores(embedding(one), train, held)) for name, one in models.items()}
    scores |= {name: (likelihood(one), np.nan, np.nan) for name, one in task.baselines(data).items()}
    components = principal_components(session, task.config.model.latent, train, val)
    scores[f"{task.config.model.latent} principal components"] = (np.nan, *neighbour_scores(components, train, held))
    return scores


def show(title, scores):
    print(f"\n{title}\n  {'':28}{'log-likelihood':>16}{'type accuracy':>16}{'batch mixing':>16}")
    for name, values in scores.items():
        print(f"  {name:28}" + "".join(f"{'' if np.isnan(value) else f'{value:.3f}':>16}" for value in values))


def main(cache):
    task, model, store, split = trained("cells", __doc__, cache)
    settings = task.config.model.model_copy(update={"discriminator_weight": 0.0})
    plain = Loop(type(task)(task.config.model_copy(update={"model": settings}), store.sessions), store).run().model
    models = {"autoencoder": model, "without the discriminator": plain.eval()}
    tables, sizes = [], [session.rows[split] for session in store.sessions]
    for data, size in zip(store, sizes, strict=True):
        tables.append(session_scores(task, models, data, split))
        show(f"{data.session.id}: {size} {split} cells", tables[-1])
    if len(tables) > 1:
        pooled = {name: np.average([table[name] for table in tables], axis=0, weights=sizes) for name in tables[0]}
        show(f"Mean over all {sum(sizes)} {split} cells", pooled)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
