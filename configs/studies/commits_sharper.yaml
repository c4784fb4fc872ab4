# The claims that commits.yaml left within noise, on every author and every test row: docs/results/forgetting.md.
#   cfl sweep --config configs/studies/commits_sharper.yaml --data.source commits.parquet --jobs 2
base:
  - ../commits.yaml
  - commits_base.yaml
  - {data.max_devices: null, data.max_test_examples: null, warmup.seed: 0, federated.eval_batch_size: 512}
grid:
  seed, data.seed: [0, 1, 2, 3, 4]
variants:
  - {replay: NoReplay}
  - {replay: [NaiveUniform, ApproximateUniform], replay.size: 10}
  - {replay: FixedProportion, replay.p: 0.8, replay.size: 10}
  - {replay: NoReplay, regularizer: ModelRegularizer, regularizer.mu: 0.1}
