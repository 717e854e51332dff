# Two classes in the plane. Nothing is trained: leave-one-out chooses the bandwidth and the penalty.
model:
  class_path: lightning_tasks.DiscriminantTask
data:
  train: example:mixture
  val: example:mixture
  test: example:mixture
  predict: example:mixture
  targets: [colour]
