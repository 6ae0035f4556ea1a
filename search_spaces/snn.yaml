# A spiking classifier of images, made of leaky integrate-and-fire neurons. docs/snn.md explains each key.
#
#   python tune.py --space snn --data digits.csv.gz
#
# Trials are ranked by their accuracy on the validation images.
task: snn

train:
  epochs: 16
  batch_size: 64
  base_lr: {default: 5e-3, low: 2e-3, high: 8e-3, log: true}
  lr_schedule: onecycle
  clip_norm: 1
  validate_every: 2

stimulus:
  steps: 12           # the length of the simulation
  start: 1            # the image is shown for start <= step < end, and the input is blank otherwise
  end: 11
  coding: constant    # or poisson: each pixel is a chance of a spike at each step
  shift: {default: 1, low: 1, high: 2}    # training images move by up to this many pixels; use 0 for other data

model:
  layers: 1
  width: {default: 256, choices: [256, 384]}
  decay: {default: 0.6, low: 0.4, high: 0.9}              # the share of a potential that is left after a step
  surrogate_slope: {default: 2.5, low: 1.5, high: 4}      # how narrowly gradients pass around the threshold

search:
  trials: 6
  first_rung: 0.5
