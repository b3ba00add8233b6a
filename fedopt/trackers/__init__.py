"""Trackers: copies of each round's figures for other tools."""
