"""Privacy for each example or person: DP-SGD at the sites (Abadi et al. 2016).

The server plans the sampling and the noise from noisy counts. A site trusts no plan: it works out what each
task costs, and pays from its own ledger before it answers.
"""
