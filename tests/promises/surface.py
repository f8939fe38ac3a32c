"""The public names and their parameters. Run as a module, it prints them as JSON."""

import inspect
import json
from importlib import import_module

MODULES = ("cupyops", "cupyops.proximal", "cupyops.torch", "cupyops.jax", "cupyops.dask")
_SIGNS = {f"__{side}{sign}__" for side in ("", "r") for sign in ("add", "sub", "mul", "truediv")}
_SIGNS |= {"__neg__", "__pos__"}


def surface(module):
    """For each name, a list of its parameters, or "property" or "writable"."""
    found = {}
    for name in import_module(module).__all__:
        value = getattr(import_module(module), name)
        if name != "LinOp":  # which only the operators construct
            found[name] = _member(value)
        bases = [base for base in getattr(value, "__mro__", ()) if "cupyops" in base.__module__]
        members = {key for base in bases for key in vars(base) if key[0] != "_" or key in _SIGNS}
        found |= {f"{name}.{key}": _member(getattr(value, key)) for key in sorted(members)}
    return found


def _member(member):
    if callable(member):
        return _parameters(member)
    return "writable" if getattr(member, "fset", None) else "property"


def _parameters(function):
    """As "name: KIND" or "name: KIND = default"."""
    return [
        f"{each.name}: {each.kind.name}"
        + ("" if each.default is each.empty else f" = {each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


if __name__ == "__main__":
    lines = [
        f'"{m}:{name}": {json.dumps(each)}' for m in MODULES for name, each in surface(m).items()
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
