# A variational autoencoder for single-cell counts. docs/cells.md explains each key.
#
#   python tune.py --space cells --data rna.h5ad protein.h5ad
#
# Trials are ranked by the log-likelihood of counts that the encoder never saw. The values suit hundreds to
# thousands of cells. With many more, try model.layers=2, model.width=256 and train.batch_size=128.
task: cells

train:
  epochs: 30
  batch_size: 64
  base_lr: {default: 6e-3, low: 4e-3, high: 1e-2, log: true}
  lr_schedule: onecycle
  session_schedule: round_robin
  batches_per_step: round     # each step has cells of every session, for the discriminator to compare
  burn_in: 5          # epochs over which the noise on the discriminator's input fades
  validate_every: 3

masking:
  ratio: {default: 0.5, low: 0.3, high: 0.6}    # the share of a training cell that the encoder doesn't see

model:
  likelihood: {default: nb, choices: [nb, zinb]}    # zin and ziln suit values that aren't counts
  latent: 50
  layers: 1
  width: {default: 128, choices: [128, 256]}
  dropout: 0
  kl_weight: {default: 1.25, low: 1.1, high: 1.6}   # below 1, likelihood holds up but cell types blur
  # Not searched, because likelihood doesn't reward mixing. Raise it to mix batches more; 0 turns it off.
  discriminator_weight: 0.05

search:
  trials: 8
  first_rung: 0.5
