"""Differential privacy: for whole clients at the server, and in `dp_sgd` for each example at the sites."""
