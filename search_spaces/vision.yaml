# A small image-to-response model for about a thousand images a session, which trains in under a minute on one core.
# For tens of thousands of images, or for video, start from vision_sensorium. docs/vision.md explains each key.
task: vision

data:
  image_height: 56         # taller images are scaled down to this

model:
  # Few images can't teach a network its first filters, so fixed Gabor filters measure local contrast and colour.
  gabor_filters: 32
  gabor_grid: 7            # rows of the map that the core sees; raise it for small receptive fields
  layers: {default: 2, choices: [1, 2, 3]}
  width: {default: 64, choices: [32, 64]}
  input_kernel: 3
  hidden_kernel: 3
  pad_input: true
  activation: relu
  read_all_layers: true
  readout: average         # each unit weights the map by its Gaussian, instead of sampling one point
  readout_spread: {default: 0.35, low: 0.2, high: 0.5}    # the Gaussian's start; the image runs from -1 to 1

loss:
  likelihood: poisson      # or gamma
  scaling: mean
  smoothness: 0            # 3 x 3 kernels have little to smooth
  readout_l1: {default: 0.003, low: 3e-4, high: 1e-2, log: true}

train:
  epochs: 18
  batch_size: 32
  lr_schedule: onecycle
  base_lr: {default: 0.015, low: 6e-3, high: 3e-2, log: true}
  readout_lr_scale: 0.3
  weight_decay: {default: 0.2, low: 0.03, high: 1.0, log: true}
  shift: {default: 0.05, low: 0.0, high: 0.08}    # training images are jittered by up to this share of their height
  validate_every: 2

search:
  objective: correlation   # or poisson_loss, gamma_loss, exponential_loss
  trials: 12
