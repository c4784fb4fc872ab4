# The localisation paper's study: its three scenarios, 10 runs each, on MNIST and Fashion-MNIST.
#   cfl sweep --config configs/sweeps/localize_paper.yaml --data.root FOLDER --jobs 2
command: localize
grid:
  seed: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  scenario: [itl, idl, icl]
