# The digits in five pairs, one pair a window, on 100 devices with skewed labels. Without replay the CNN
# forgets each pair as it learns the next.
#   cfl fit --config configs/federated_mnist.yaml
#   cfl fit --config configs/federated_mnist.yaml --replay ApproximateUniform --replay.size 20
data:
  class_path: ImageData
  scenario: icl
  devices: 100
  dirichlet_alpha: 0.5  # null deals the examples evenly at random
model: CNN
warmup:
  epochs: 0
federated:
  rounds_per_window: 10
  cohort_size: 10
  client_batch_size: 32
  client_lr: 0.1
  eval_batch_size: 128
attribution:
  enabled: true
