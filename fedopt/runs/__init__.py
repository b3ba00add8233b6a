"""A run from start to finish: its folder, its checkpoints and what the terminal shows."""
