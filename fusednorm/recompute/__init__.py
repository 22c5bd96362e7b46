"""Keeps what follows from a norm out of what autograd saves, and rebuilds it in backward."""
