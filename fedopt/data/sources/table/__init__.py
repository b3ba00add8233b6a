"""Users' own tables. Every run imports this, so the modules that need pyarrow load on first use."""

from fedopt.data.sources.table.source import Table

__all__ = ["Table"]
