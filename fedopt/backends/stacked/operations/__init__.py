"""The forward and backward pass of each torch call, for a stack of clients at once."""
