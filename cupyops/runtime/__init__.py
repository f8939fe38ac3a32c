"""Internal: what every operator shares. Arrays, layouts, plans, kernels and launches."""
