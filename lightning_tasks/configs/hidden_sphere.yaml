# A sphere among 30 columns of noise, which a learned scale for each column switches off.
seed_everything: 0
model:
  class_path: lightning_tasks.SmootherTask
  init_args:
    embedding: {type: Scale, features: 33}
    support_size: 2048
    scale_lr: 0.1
    schedule: cosine
data:
  train: example:hidden_sphere
  val: example:hidden_sphere
  test: example:hidden_sphere
  predict: example:hidden_sphere
  targets: [y]
trainer:
  max_epochs: 10
