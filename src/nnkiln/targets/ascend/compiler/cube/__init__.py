"""Convolutions and matrix products, on the cube cores."""
