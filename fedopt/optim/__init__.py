"""Optimizers. Each serves one client, a stack of clients and the server."""
