# A field on the globe. Nothing is trained: leave-one-out chooses the bandwidth.
model:
  class_path: lightning_tasks.SmootherTask
  init_args:
    embedding: LonLat
    degree: 1
data:
  train: example:sphere
  val: example:sphere
  test: example:sphere
  predict: example:sphere
  inputs: [lon, lat]
  targets: [y]
