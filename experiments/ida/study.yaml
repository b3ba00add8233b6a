# Where does Inverse Distance Aggregation help? The plain mean is the control: like IDA, it ignores sizes.
title: IDA against the mean
base:
  data: {name: fashion-mnist, train_examples: 6000}
  partition: {name: iid, clients: 10}
  model: {name: mlp, hidden: [64]}
  algorithm: fedavg
  client: {optimizer: {name: sgd, lr: 0.1}, epochs: 1, batch_size: 32}
  rounds: 40
  evaluate_every: 2
variants:
  Weighted mean: {server.aggregator: mean}
  Plain mean: {server.aggregator: plain-mean}
  IDA: {server.aggregator: ida}
  IDA + size: {server.aggregator: {name: ida, by_size: true}}
  IDA + INTRAC: {server.aggregator: {name: ida, intrac: true}}
grid:
  clients:
    IID: {}
    5 classes each: {partition: {name: classes, clients: 10, per_client: 5}}
    2 classes each: {partition: {name: classes, clients: 10, per_client: 2}}
    5 classes, 3 of 10 a round: {partition: {name: classes, clients: 10, per_client: 5}, server.clients_per_round: 3}
    2 classes, 3 of 10 a round: {partition: {name: classes, clients: 10, per_client: 2}, server.clients_per_round: 3}
    Unbalanced sizes: {partition: {name: quantity, clients: 10, alpha: 0.5, min_size: 20}}
    Unbalanced, Dirichlet 0.3: {partition: {name: dirichlet, clients: 10, alpha: 0.3, min_size: 20}}
    IID, 3 noisy clients: {faults.noisy_labels: {share: 0.3, rate: 0.9}}
    5 classes, 3 noisy clients:
      partition: {name: classes, clients: 10, per_client: 5}
      faults.noisy_labels: {share: 0.3, rate: 0.9}
seeds: 3
score: 5
