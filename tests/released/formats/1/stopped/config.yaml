seed: 0
out_dir: stopped
data:
  class_path: tests.toy.ToyData
  train:
  - - 2
    - 2
    - 2
  - - 3
    - 0
    - 1
  test: 1
  targets: null
model:
  class_path: tests.toy.Mean
warmup:
  epochs: 2.0
  lr: null
  batch_size: 64
  max_examples: null
  seed: null
federated:
  rounds_per_window: 2
  cohort_size: 50
  local_epochs: 1
  client_batch_size: 16
  client_lr: 0.5
  client_clip_norm: null
  max_examples_per_device: null
  weighting: examples
  include_idle_devices: false
  server_optimizer:
    class_path: Adam
    lr: 0.5
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    weight_decay: 0.0
    amsgrad: false
    foreach: null
    maximize: false
    capturable: false
    differentiable: false
    fused: null
    decoupled_weight_decay: false
  engine: auto
  schedule: continual
  memory_budget_mb: null
  eval_batch_size: 256
replay:
  class_path: ApproximateUniform
  size: 2
  rounding: stochastic
regularizer:
  class_path: ModelRegularizer
  mu: 0.001
callbacks:
- class_path: tests.toy.Recorder
- class_path: tests.runs.test_resume.Disturb
attribution:
  enabled: true
  by_device: false
  rule: adaptive
  probe_size: 256
  tolerance: 0.002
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
  group: null
  entity: null
