# The FgT paper's full setting, on every GPU of the machine. It stacks on alexa_like.yaml:
#   cfl fit --config configs/alexa_like.yaml --config configs/paper_scale.yaml
# The paper gives no rounds, rates or batch size. Those here are starting points, not tuned at this size:
# choose yours with --data.validation_fraction.
baseline: false
data:
  max_devices: 10000
  max_test_examples: null
  synthetic:
    devices: 10000
model:
  name: google-bert/bert-base-uncased
  dropout: null
warmup:
  epochs: 1
  lr: null
federated:
  rounds_per_window: 20
  cohort_size: 800
  local_epochs: 1
  client_lr: 0.01
  max_examples_per_device: null
  server_optimizer:
    lr: 1
  eval_batch_size: 256
replay:
  class_path: ApproximateUniform
  size: 100
  rounding: floor
fabric:
  devices: auto
  precision: bf16-mixed
