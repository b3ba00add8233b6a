"""What computes gradients: plain autograd, or many clients at once in a traced stack."""
