"""Kernels that keep a tile of a solver's state on the chip, for graphs of local stencils."""
