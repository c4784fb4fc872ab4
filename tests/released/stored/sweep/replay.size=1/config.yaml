seed: 0
out_dir: sweep/replay.size=1
data:
  class_path: tests.released.plugins.ToyData
  train:
  - - 4
    - 2
    - 3
  - - 3
    - 5
    - 0
  - - 2
    - 2
    - 2
  test: 1
  targets: null
model:
  class_path: tests.released.plugins.Mean
warmup:
  epochs: 2.0
  lr: null
  batch_size: 64
  max_examples: null
  seed: null
federated:
  rounds_per_window: 2
  cohort_size: 2
  local_epochs: 1
  client_batch_size: 2
  client_lr: 0.1
  client_clip_norm: 1.0
  max_examples_per_device: null
  weighting: examples
  include_idle_devices: false
  server_optimizer:
    class_path: SGD
    lr: 1.0
    momentum: 0.0
    dampening: 0.0
    weight_decay: 0.0
    nesterov: false
  engine: auto
  schedule: continual
  memory_budget_mb: null
  eval_batch_size: 256
replay:
  class_path: NaiveUniform
  size: 1
  rounding: stochastic
regularizer: null
callbacks:
- class_path: tests.released.plugins.Tally
  file_name: tally.txt
attribution:
  enabled: false
  by_device: false
  rule: adaptive
  probe_size: 256
  tolerance: 0.001
fabric:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: 64-true
checkpoint:
  every_seconds: 60.0
wandb:
  mode: disabled
  project: cfl
  group: grid
  entity: null
