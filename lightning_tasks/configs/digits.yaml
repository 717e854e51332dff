# A small network with a smoother as its head, on scikit-learn's digits.
seed_everything: 0
model:
  class_path: lightning_tasks.SmootherClassifierTask
  init_args:
    embedding:
      - {type: nn.Conv2d, in_channels: 1, out_channels: 16, kernel_size: 3}
      - nn.GELU
      - nn.Flatten
      - {type: nn.Dropout, p: 0.2}
      - {type: nn.Linear, in_features: 576, out_features: 32}
    support_size: 256
    schedule: cosine
data:
  train: example:digits
  test: example:digits
  predict: example:digits
  targets: [digit]
  batch_size: 128
trainer:
  max_epochs: 20
