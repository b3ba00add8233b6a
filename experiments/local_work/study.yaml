# How many rounds does local work save? After Table 2 of McMahan et al. (2017), with a smaller network.
title: FedSGD against FedAvg
base:
  data: fashion-mnist
  model: {name: mlp, hidden: [64]}
  algorithm: fedavg
  server: {clients_per_round: 10}
  rounds: 100
variants:
  FedSGD: {algorithm: fedsgd, rounds: 500, tune: {server.optimizer.lr: [0.1, 0.2, 0.4, 0.8]}}
  FedAvg, E = 5, B = 540:
    {client: {epochs: 5, batch_size: full}, rounds: 200, tune: {client.optimizer.lr: [0.03, 0.1, 0.3, 1]}}
  FedAvg, E = 1, B = 50: {client: {epochs: 1, batch_size: 50}, tune: {client.optimizer.lr: [0.03, 0.1, 0.3, 1]}}
  FedAvg, E = 5, B = 50: {client: {epochs: 5, batch_size: 50}, tune: {client.optimizer.lr: [0.03, 0.1, 0.3, 1]}}
  FedAvg, E = 1, B = 10: {client: {epochs: 1, batch_size: 10}, tune: {client.optimizer.lr: [0.03, 0.1, 0.3, 1]}}
  FedAvg, E = 5, B = 10: {client: {epochs: 5, batch_size: 10}, tune: {client.optimizer.lr: [0.01, 0.03, 0.1, 0.3]}}
grid:
  partition:
    IID: {partition: {name: iid, clients: 100}, target: 0.8}
    2 shards each: {partition: {name: shards, clients: 100, per_client: 2}, target: 0.7}
seeds: 3
stop_at_target: true
