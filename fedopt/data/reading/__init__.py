"""What the sources read with: from arrays, Datasets, pictures and text to examples and labels."""
