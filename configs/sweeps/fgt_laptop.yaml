# The FgT paper's study at laptop size: 12 settings on each of 3 populations, 36 runs.
#   cfl sweep --config configs/sweeps/fgt_laptop.yaml --jobs 2
# A synthetic device has 16 training rows a window on average, so the buffers hold much less than a window,
# about one, and far more. For your own data, add --data.source FILE and scale the sizes to its devices.
# Unlike the paper, the base caps a device's examples in a round, which also limits what a large buffer costs.
base:
  - ../alexa_like.yaml
  - {replay.rounding: floor, attribution.enabled: false}
grid:
  seed, data.seed: [0, 1, 2]
variants:
  - {replay: NoReplay, federated.schedule: static}
  - {replay: NoReplay}
  - {replay: [NaiveUniform, ApproximateUniform], replay.size: [5, 20, 200]}
  - {replay: FixedProportion, replay.p: 0.8, replay.size: [5, 20, 200]}
  - {replay: NoReplay, regularizer: ModelRegularizer, regularizer.mu: 0.001}
