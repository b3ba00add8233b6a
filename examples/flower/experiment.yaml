# The same file runs with `fedopt simulate experiment.yaml`.
rounds: 3
data: digits
partition: {name: dirichlet, clients: 2, alpha: 0.5}
model: net.py:build
algorithm: fedadam
client:
  optimizer: {name: sgd, lr: 0.1}
  batch_size: 16
