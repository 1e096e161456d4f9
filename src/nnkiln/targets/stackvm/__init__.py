"""The StackVM of nncase 1.x, and its `.kmodel` files."""
