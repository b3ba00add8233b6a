"""Algorithms: what a client computes, and the parts that a published method is made of."""
