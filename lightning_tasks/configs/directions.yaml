# From the sphere to the sphere, by kernel ridge on the geodesic error.
seed_everything: 0
model:
  class_path: lightning_tasks.RidgeTask
  init_args:
    embedding: {type: Scale, features: 3}
    output: Sphere
    support_size: 256
data:
  train: example:directions
  val: example:directions
  test: example:directions
  predict: example:directions
  targets: [y1, y2, y3]
trainer:
  max_epochs: 5
