"""IREE's V0 interpreter bytecode, and the `.emod` file that holds it."""
