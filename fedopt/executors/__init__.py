"""Executors: they carry a task to clients and their replies back."""
