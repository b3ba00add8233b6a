# Every task trains as with nothing set: at most 10 clients a round, one epoch, batches of 32.
# `rate` is the client rate on which its grids are first centred. `held_out` tasks had no part in the
# choice of the recipe.
MLP:
  rate: 0.1
  rounds: 100
  data: {name: fashion-mnist, train_examples: 33000, validation: 0.09, test_examples: 2000}
  partition: {name: shards, clients: 100}
  model: {name: mlp, hidden: [100, 100]}
LeNet:
  rate: 0.1
  rounds: 50
  data: {name: fashion-mnist, train_examples: 12500, validation: 0.2, test_examples: 2000}
  partition: {name: dirichlet, clients: 100, alpha: 0.1}
  model: lenet
Text LSTM:
  rate: 3
  rounds: 50
  data: {name: speakers, length: 12, train_examples: 14000, validation: 0.08, test_examples: 1000}
  model: {name: lstm, hidden: 64, layers: 1}
Digits:
  rate: 0.3
  rounds: 50
  data: {name: digits, validation: 0.2}
  partition: {name: dirichlet, clients: 20, alpha: 0.3}
  model: mlp
Heart disease:
  rate: 0.1
  rounds: 50
  convex: true
  config: ../../examples/heart_disease/config.yaml
  data: {validation: 0.2}
BatchNorm CNN:
  held_out: true
  rate: 0.1
  rounds: 50
  data: {name: fashion-mnist, train_examples: 9000, validation: 0.28, test_examples: 2000}
  partition: {name: classes, clients: 70, per_client: 3}
  model: {name: lenet, norm: batch, width: 0.7}
Image LSTM:  # reads a picture row by row
  held_out: true
  rate: 0.3
  rounds: 50
  data: {name: fashion-mnist, train_examples: 12000, validation: 0.2, test_examples: 2000}
  partition: {name: dirichlet, clients: 100, alpha: 0.5}
  model: {name: lstm, hidden: 32, layers: 1}
Synthetic:
  held_out: true
  rate: 0.1
  rounds: 100
  convex: true
  data: {name: synthetic, clients: 50, size: 200, validation: 0.2}
  model: linear
