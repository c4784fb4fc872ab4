base:
  - data: {class_path: tests.released.plugins.ToyData, train: [[4, 2, 3], [3, 5, 0], [2, 2, 2]]}
    model: tests.released.plugins.Mean
    callbacks: [tests.released.plugins.Tally]
    replay: NaiveUniform
    federated: {rounds_per_window: 2, cohort_size: 2, client_batch_size: 2}
    fabric: {accelerator: cpu, precision: 64-true}
    wandb: {mode: disabled}
grid:
  replay.size: [1, 2, 3]
