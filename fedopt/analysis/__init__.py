"""What is done with data and finished models other than training: describe, evaluate, export."""
