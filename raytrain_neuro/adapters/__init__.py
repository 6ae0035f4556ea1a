"""A lab's own loop, LightningModule or estimator as a search trial. docs/own-model.md shows each."""
