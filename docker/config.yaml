# The run of `docker compose up`. The same file simulates: fedopt simulate docker/config.yaml
rounds: 30
data: digits
partition: {name: dirichlet, clients: 4, alpha: 0.5}
model: mlp
