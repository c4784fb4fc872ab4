# Is the forgetting due to drift? Shuffling texts between windows removes the drift and keeps every device's
# counts, so FgT that remains comes from noise or unstable training. 12 runs.
#   cfl sweep --config configs/sweeps/control_time_shuffled.yaml --config MY_FIT_CONFIG.yaml
base:
  - ../alexa_like.yaml
  - {attribution.enabled: false}
grid:
  seed, data.seed: [0, 1, 2]
  data.shuffle_time: [false, true]
  replay: [NoReplay, ApproximateUniform]
