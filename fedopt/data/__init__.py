"""Data: sources, partitions, and the examples that each client holds."""
