# PFLlib's benchmark (Zhang et al. 2025) on Fashion-MNIST. run.py adds the partition and the method.
seed: 0
plugins: [partitions.py]
data: {name: fashion-mnist, pool_test: true, normalize: {mean: 0.5, std: 0.5}}
model: {name: cnn, padding: 0}
client:
  optimizer: {name: sgd, lr: 0.005}
  epochs: 1
  batch_size: 10
server:
  clients_per_round: 20
