# NIID-Bench (Li, Diao, Chen and He 2022): FedAvg on Fashion-MNIST split by Dirichlet 0.5.
# The published figure is the best test accuracy over the rounds.
seed: 0
rounds: 50
data: fashion-mnist
partition: {name: dirichlet, clients: 10, alpha: 0.5, balance: true, min_size: 10}
model: lenet
algorithm: fedavg
client:
  optimizer: {name: sgd, lr: 0.01, momentum: 0.9, weight_decay: 1.0e-5}
  epochs: 10
  batch_size: 64
server:
  clients_per_round: 10
