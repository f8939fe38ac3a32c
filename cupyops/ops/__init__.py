"""Internal: one package for each operator."""
