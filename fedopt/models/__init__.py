"""Models: ordinary torch modules, built to fit the data."""
