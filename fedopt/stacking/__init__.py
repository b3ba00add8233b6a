"""The fast path: many clients trained at once, in a form derived from the user's own module.

`trace` records the module's torch calls on one batch, and `rewrites` simplifies them. `program` turns each
call into an operation on tensors with a leading client axis: a hand-written one, else `vmap`. `copies` runs
the program forwards and backwards, and `check` compares the result with plain autograd.
"""
