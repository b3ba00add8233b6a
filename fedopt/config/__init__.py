"""Settings: their schema, and how files and overrides become a checked `Config`."""
