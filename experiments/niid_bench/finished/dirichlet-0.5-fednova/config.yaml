seed: 0
rounds: 50
data:
  name: fashion-mnist
  validation: 0
  train_examples: null
  test_examples: null
  path: null
partition:
  name: dirichlet
  local_test: 0
  clients: 10
  alpha: 0.5
  min_size: 10
  balance: true
model:
  name: lenet
  dtype: float32
  width: 1
  norm: none
loss: null
algorithm:
  name: fednova
client:
  optimizer:
    name: sgd
    lr: 0.01
    momentum: 0.9
    nesterov: false
    weight_decay: 1.0e-05
  schedule:
    name: constant
  epochs: 10
  steps: null
  batch_size: 64
  shuffle: true
  clip: null
  svrg: null
server:
  optimizer:
    name: sgd
    lr: 1.0
    momentum: 0
    nesterov: false
    weight_decay: 0
  schedule:
    name: constant
  clients_per_round: 10
  aggregator:
    name: mean
  averaging: null
  early_stopping: null
  warm_start: null
  deadline: 600
  quorum: 1
deployment:
  clients: null
  gather: null
  patience: null
  grace: 5
  buffer_mib: 64
privacy: null
compression: null
faults: null
evaluate_every: 1
checkpoint_seconds: 10
gather_mib: 2048
device: auto
stack: true
executor:
  name: local
  memory_mib: 512
trackers: []
plugins: []
