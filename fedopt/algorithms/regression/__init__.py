"""The statistics behind `newton`: each family's sums, the terms of a model, the solver and its table."""
