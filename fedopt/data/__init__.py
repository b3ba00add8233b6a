"""Data: a source (`sources/`) loads a corpus, and a partition deals it out to the clients of a federation."""
