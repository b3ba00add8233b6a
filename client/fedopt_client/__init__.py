"""The deployment client: connects, retries and keeps its state on disk."""
