"""The steps of a graph. Each has its NumPy definition, its element and its transpose."""
