"""Chains of layers that pass an image along row by row, so that it is never stored whole."""
