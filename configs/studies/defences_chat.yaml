# The study of defences on chat messages, on top of ../commits.yaml: docs/results/defences.md.
data:
  start: 2015-08-01
  windows: 5
  window_length: 12w
  max_test_examples: 1000
federated:
  rounds_per_window: 8
  cohort_size: 20
  max_examples_per_device: 16
  eval_batch_size: 1024
