# Does replay help by remembering, or only by training on more rows? No memory gets ever more compute, as
# larger cohorts and as more local epochs, to bracket the cost of replay. 18 runs.
#   cfl sweep --config configs/sweeps/control_equal_compute.yaml --config MY_FIT_CONFIG.yaml
# Compare replay with the no-memory runs that trained on as many examples; the report lists each run's.
# A cohort cannot outgrow a window's devices: with fewer than 150, scale the sizes down.
base:
  - ../alexa_like.yaml
  - {attribution.enabled: false}
grid:
  seed, data.seed: [0, 1, 2]
variants:
  - {replay: ApproximateUniform, federated.cohort_size: 50, federated.local_epochs: 1}
  - {replay: NoReplay, federated.cohort_size: [50, 100, 150], federated.local_epochs: 1}
  - {replay: NoReplay, federated.cohort_size: 50, federated.local_epochs: [2, 3]}
