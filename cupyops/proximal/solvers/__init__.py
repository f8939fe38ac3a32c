"""The solvers of `Problem`. Each builds its iteration as a graph, which the generator fuses."""
