"""Client-level differential privacy: its settings, its accountant, the mechanism and its ledger."""
