"""The round engine: sample, train, check, aggregate, step, evaluate."""
