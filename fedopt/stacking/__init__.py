"""The fast path: many clients trained at once, in a form derived from the user's own module.

`trace` records the module's torch calls on one batch. `program` turns each call into an operation on
tensors with a leading client axis: a hand-written one from `dense` or `layers`, else `vmap`. `copies`
runs the program forwards and backwards, and `check` compares the result with plain autograd.
"""
