"""Losses, and the metrics that go with them."""
