# The FgT paper's whole study: 23 settings on each of 5 populations, 115 runs of BERT-base. It needs GPUs.
#   cfl sweep --config configs/sweeps/fgt_paper.yaml --submit
# The paper's data is private, so this uses the synthetic stream. For your own, add: --data.source FILE
base:
  - ../alexa_like.yaml
  - ../paper_scale.yaml
  - {replay.rounding: floor, attribution.enabled: false}
grid:
  seed, data.seed: [0, 1, 2, 3, 4]
variants:
  - {replay: NoReplay, federated.schedule: static}
  - {replay: NoReplay}
  - {replay: [NaiveUniform, ApproximateUniform], replay.size: [10, 100, 1000]}
  - {replay: FixedProportion, replay.p: [0.2, 0.5, 0.8], replay.size: [10, 100, 1000]}
  - {replay: NoReplay, regularizer: ModelRegularizer, regularizer.mu: [0.0001, 0.001, 0.01, 0.1, 0.5, 1]}
