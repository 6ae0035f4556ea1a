# The mtm space that runs of format 1 were started with, so that they resume with the same command.
task: mtm

data:
  bin_size: 0.02              # seconds; the window is 1 s, or the trial's length if that is shorter
  val_fraction: 0.1

exam:
  masks_per_mode: 1           # with only a few sessions, raise this and val_fraction for a steadier score
  non_target_regions: [void]  # labels that the region modes never pick

masking:
  ratio: {default: 0.5, low: 0.15, high: 0.6}
  causal_ratio: {default: 0.1, low: 0.05, high: 0.3}
  weights:                    # how often each mode is drawn
    neuron: 4
    causal: {default: 1, low: 0.5, high: 6, log: true}
    inter_region: 1
    intra_region: 2
  per_window: false
  equal_entries: true

model:
  width: 64
  layers: 1
  heads: 4
  feedforward: 2
  dropout: {default: 0.12, low: 0.0, high: 0.3}
  dropout_style: window
  stitcher_width: null
  final_norm: false
  start: data
  scale_inputs: true
  smoothing: [2, 6]
  correct_for_mask: true
  session_positions: true

train:
  epochs: 40
  batch_size: 24
  even_batches: true
  base_lr: {default: 5e-4, low: 1e-4, high: 3e-3, log: true}   # the peak rate is this x sqrt(batch_size)
  warmup: 0.05
  stitcher_lr_scale: 0.1
  readout_lr_scale: {default: 4, low: 1, high: 8, log: true}
  readout_l2: {default: 400, low: 20, high: 2000, log: true}
  validate_every: 4           # epochs
  patience: {default: 5, low: 2, high: 8}                      # validations

search:
  objective: bps
  trials: 24
