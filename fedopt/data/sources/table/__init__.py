"""Users' own tables. Every run imports this, so the modules that need pyarrow load on first use.

A file becomes a `Sheet` of columns (reading.py). Each site summarises its sheet (site.py), within what it
may disclose (disclosure.py, consent.py). The summaries give one schema (agreement.py), by which every site
turns its rows into tensors (encoding.py).
"""

from fedopt.data.sources.table.source import TableSource

__all__ = ["TableSource"]
