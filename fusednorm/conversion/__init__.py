"""Chooses the modules to convert, swaps their classes, and says what it did."""
