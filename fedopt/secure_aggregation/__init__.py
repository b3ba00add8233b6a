"""Secure aggregation: the server learns the sum of the clients' updates, and no single one.

The protocol is the double masking of Bonawitz et al. 2017, on the sparse graph of Bell et al. 2020 when the
cohort is large.
"""
