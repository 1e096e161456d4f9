"""From core ops to a tile program."""
