# The claims that synthetic.yaml left within noise, on every test row of one population: docs/results/forgetting.md.
#   cfl sweep --config configs/studies/synthetic_sharper.yaml --jobs 2
base:
  - ../alexa_like.yaml
  - synthetic_base.yaml
  - {data.max_test_examples: null, warmup.seed: 0, wandb.mode: disabled}
grid:
  seed: [0, 1, 2, 3, 4]
variants:
  - {replay: NoReplay}
  - {replay: NoReplay, federated.schedule: static}
  - {replay: [NaiveUniform, ApproximateUniform], replay.size: 20}
  - {replay: FixedProportion, replay.p: 0.8, replay.size: 20}
