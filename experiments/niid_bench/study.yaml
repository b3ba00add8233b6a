title: NIID-Bench on Fashion-MNIST
base: fedavg.yaml
variants:
  FedAvg: {algorithm: fedavg}
  FedProx: {algorithm: {name: fedprox, mu: 0.01}}
  SCAFFOLD: {algorithm: scaffold}
  FedNova: {algorithm: fednova}
grid:
  partition:
    Dirichlet 0.5: {}
    IID: {partition: {name: iid, clients: 10}}
seeds: 1
score: best
