# The best rule of study.yaml against the clean run, trained for longer.
title: Multi-Krum after 100 rounds
base:
  data: fashion-mnist
  partition: {name: dirichlet, clients: 100, alpha: 0.5}
  model: {name: mlp, hidden: [64]}
  algorithm: fedavg
  client: {optimizer: {lr: 0.1}}
  server: {clients_per_round: 20}
  rounds: 100
  evaluate_every: 4
variants:
  clean, mean: {}
  20% faulty, multi-krum: {server.aggregator: multi-krum, faults.sign_flip: {share: 0.2, scale: 10}}
seeds: 3
score: 3
