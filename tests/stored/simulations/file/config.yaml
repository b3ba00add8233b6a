seed: 0
rounds: 4
data:
  name: synthetic
  validation: 0
  train_examples: null
  test_examples: null
  alpha: 1
  beta: 1
  iid: false
  clients: 4
  size: null
  features: 5
  classes: 3
  test_fraction: 0.2
partition:
  name: natural
  local_test: 0
model:
  name: HERE/net.py:build
  text_path: HERE/net.py
loss: null
algorithm:
  name: auto
  shared_rate: true
client:
  optimizer:
    name: adagrad-norm
    lr: 0.06
    polyak: 2
    max_rate: 5
  schedule:
    name: constant
  epochs: 1
  steps: null
  batch_size: 32
  shuffle: true
  clip: null
  precision: null
  svrg: null
server:
  optimizer:
    name: muon
    lr: 1.0
    momentum: 0.9
    nesterov: true
    weight_decay: 0
    iterations: 5
    scale: norm
  schedule:
    name: constant
  clients_per_round: 3
  aggregator:
    name: mean
  averaging:
    start: 1
    power: 9
    decay: null
    last: null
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
device: cpu
stack: true
executor:
  name: local
  memory_mib: 512
trackers: []
plugins: []
