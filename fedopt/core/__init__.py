"""What every layer uses: the layout, messages, seeds, errors, files and the registry of parts."""
