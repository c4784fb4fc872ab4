# Does the main job measure drift? Forgetting should show without memory, shrink with replay,
# and vanish when the synthetic stream stands still. 9 runs.
base:
  - ../alexa_like.yaml
  - {attribution.enabled: false}
grid:
  seed, data.seed: [0, 1, 2]
variants:
  - {replay: NoReplay}
  - {replay: ApproximateUniform}
  - {replay: NoReplay, data.synthetic.drift: 0}
