"""The text of `Problem.explain`."""

from cupyops.proximal.functions.base import text_of
from cupyops.proximal.solvers.method import Method


def explanation_of(method: Method) -> str:
    device, names = method.machine.device, method.model.names
    lines = [f"Solver: {method.title}, {method.describe_place()}."]
    lines += [f"{name} = {variable!r}" for variable, name in names.items()]
    if device:
        lines.append(f"It needs {in_units(method.engine.memory)} on the GPU.")
    for part, terms in method.describe():
        lines.append(f"{part}:" if terms else f"{part}.")
        lines += [f"    {text_of(term.fn, names)}" for term in terms]
    if method.adapts and method.split:
        lines.append("The steps are rebalanced at checks.")
    if device:
        lines += method.describe_kernels()
    return "\n".join(lines)


def in_units(size: int) -> str:
    """Return a number of bytes in MiB or GiB."""
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
