"""Keeps what is cheap to make again out of what autograd saves, and rebuilds it in backward."""
