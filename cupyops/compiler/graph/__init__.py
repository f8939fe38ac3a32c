"""Nodes as plain data, their NumPy definitions, and their derivatives."""
