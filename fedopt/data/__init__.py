"""A source loads examples, and a partition splits them among the clients of a `Federation`.

sources/     the values of `data`; the contracts are in source.py and, for data at deployed sites, sites.py
partition/   the values of `partition`
reading/     readers of arrays, Datasets, pictures and text, which the sources share
"""
