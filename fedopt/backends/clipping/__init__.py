"""The sum of gradients that are clipped example by example, as DP-SGD needs it.

Each example, or each person with all of their examples, is one row of a stack whose rows share their weights.
No layer or loss sees two rows at once, so one example cannot change another's gradient.
"""
