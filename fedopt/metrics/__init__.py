"""Metrics, computed from sums that add up across batches and clients."""
