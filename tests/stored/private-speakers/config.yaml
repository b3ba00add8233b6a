seed: 0
rounds: 4
data:
  name: speakers
  validation: 0
  train_examples: null
  test_examples: null
  path: /data/play.txt
  length: 4
  min_characters: 50
  test_fraction: 0.2
partition:
  name: natural
  local_test: 0
model:
  name: lstm
  dtype: float32
  embedding: 2
  hidden: 2
  layers: 1
loss: null
algorithm:
  name: fedavg
client:
  optimizer:
    name: sgd
    lr: 0.05
    momentum: 0
    nesterov: false
    weight_decay: 0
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
    name: sgd
    lr: 1.0
    momentum: 0
    nesterov: false
    weight_decay: 0
  schedule:
    name: constant
  clients_per_round: 2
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
privacy:
  epsilon: 9.0
  delta: 1.0e-05
  noise_multiplier: null
  clip: 1.0
  clip_quantile: null
  clip_rate: 0.2
  noise_limit: null
  secret: false
  public_schema: false
  diagnostics: false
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
