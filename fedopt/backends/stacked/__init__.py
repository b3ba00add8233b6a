"""The stacked backend: many clients trained at once, in a form derived from the user's own module.

`trace` records the module's torch calls on one batch, and `rewrites` simplifies them. `translation` turns
each into one of the `operations` on tensors with a leading client axis, and `program` sweeps through those.
`stack` trains with the program, and `check` compares it with autograd.
"""
