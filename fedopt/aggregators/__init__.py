"""Aggregators: a round's updates in, one out."""
