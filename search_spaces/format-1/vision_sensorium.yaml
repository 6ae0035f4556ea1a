# The space that runs of format 1 were started with, so that they resume with the same command.
task: vision

data:
  image_height: 36         # a quarter of the competition's 144 x 256

model:
  layers: 4
  width: 64
  input_kernel: 9
  hidden_kernel: 7
  separable: true
  pad_input: false
  activation: elu
  readout: sample          # a point drawn from each unit's Gaussian in training, and its centre afterwards
  readout_spread: 0.1

loss:
  likelihood: poisson
  scaling: session         # summed, times sqrt(session size / batch size)
  smoothness: {default: 6.3831, low: 0.5, high: 100, log: true}
  readout_l1: {default: 0.0076, low: 1e-3, high: 1, log: true}

train:
  epochs: 200
  batch_size: 128
  base_lr: {default: 0.005, low: 2e-3, high: 1.5e-2, log: true}
  session_schedule: longest
  batches_per_step: round  # one step for a batch of every session; 1 steps after each batch
  # After 5 validations without a gain of 0.001, go back to the best weights and cut the rate. Stop the third time.
  validate_untrained: true
  patience: 5
  tolerance: 1e-3
  lr_decay: 0.3
  min_lr: 1e-4
  lr_decay_steps: 3

search:
  objective: correlation   # or poisson_loss, gamma_loss, exponential_loss
  trials: 12
