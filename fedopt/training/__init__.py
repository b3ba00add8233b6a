"""Local work: the one training loop, for a single client or a stack of them."""
