data:
  name: hf
  inputs: text
  label: topic
  client: desk
  tokenizer: sentence-transformers/all-MiniLM-L6-v2
  length: 32
model:
  name: net.py:build
  pretrained: sentence-transformers/all-MiniLM-L6-v2
algorithm: fedavg
client:
  optimizer: {name: adamw, lr: 0.003}
  batch_size: 16
  epochs: 1
rounds: 8
