"""Simulated clients that drop out, lag, mislabel or lie."""
