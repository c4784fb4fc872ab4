seed: 0
out_dir: run
scenario: icl
domain: permuted
max_tasks: 3
epochs_per_task: 2
batch_size: 8
lr: 0.01
dropout: 0.2
accelerator: cpu
data:
  root: images
  download: false
  max_train_examples: null
  max_test_examples: null
attribution:
  enabled: true
  rule: adaptive
  probe_size: 8
  tolerance: 0.01
  save_steps: false
checkpoint:
  every_seconds: 60.0
wandb:
  mode: disabled
  project: cfl
  group: null
  entity: null
