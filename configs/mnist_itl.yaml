# Incremental task learning: MNIST, then Fashion-MNIST, with one head each.
# The setting of Wiewel and Yang, "Localizing Catastrophic Forgetting in Neural Networks" (2019).
#   cfl localize --config configs/mnist_itl.yaml
scenario: itl
epochs_per_task: 10
batch_size: 128
lr: 0.001
dropout: 0.2
attribution:
  rule: adaptive
  probe_size: 256
