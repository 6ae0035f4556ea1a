# The decode space's data settings, with a model that trains in a tenth of a second.
task: decode
data: {val_fraction: 0.1, targets: label}
model: {layers: 0, width: 4, unit_dropout: 0, dropout: 0}
train: {base_lr: 0.05, batch_size: 256, input_l2: 20, max_steps: 30, validate_every_steps: 30,
        tensorboard: false}
