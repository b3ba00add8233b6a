# Which server optimizer holds up as the clients' labels grow unlike? After Hsu et al. (2019) and Reddi et al. (2021).
title: Server optimizers under label skew
base:
  data: {name: fashion-mnist, train_examples: 20000}
  partition: {name: dirichlet, clients: 100}
  model: {name: mlp, hidden: [64]}
  client: {optimizer: {name: sgd, lr: 0.1}, epochs: 1, batch_size: 32}
  server: {clients_per_round: 10}
  rounds: 60
  evaluate_every: 4
variants:
  FedAvg: {algorithm: fedavg, tune: {server.optimizer.lr: [0.25, 0.5, 1, 2]}}
  FedAvgM: {algorithm: fedavgm, tune: {server.optimizer.lr: [0.1, 0.3, 1, 3]}}
  FedAdagrad: {algorithm: fedadagrad, tune: {server.optimizer.lr: [0.003, 0.01, 0.03, 0.1]}}
  FedAdam: {algorithm: fedadam, tune: {server.optimizer.lr: [0.003, 0.01, 0.03, 0.1]}}
  FedYogi: {algorithm: fedyogi, tune: {server.optimizer.lr: [0.003, 0.01, 0.03, 0.1]}}
  Muon: {algorithm: fedavg, server.optimizer: muon, tune: {server.optimizer.lr: [0.3, 1, 3, 10]}}
grid:
  Dirichlet alpha:
    0.05: {partition.alpha: 0.05}
    0.2: {partition.alpha: 0.2}
    1: {partition.alpha: 1}
    100: {partition.alpha: 100}
seeds: 3
score: 3
