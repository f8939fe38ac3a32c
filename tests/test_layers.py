"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import cupyops

PACKAGE = Path(cupyops.__file__).parent
ADAPTERS = ("torch", "jax", "dask")
BELOW = {"runtime": set(), "ops": {"runtime"}, "compiler": {"runtime"}}
BELOW["proximal"] = {"runtime", "ops", "compiler"}
BELOW |= {adapter: {"runtime", "ops", "compiler", "proximal"} for adapter in ADAPTERS}
IN_COMPILER = ("emit", "graph", "schedule", "structure", "lower", "program", "gains", "operator")


def files_of(name):
    path = PACKAGE.joinpath(*name.split("."))
    return [*path.rglob("*.py"), *path.parent.glob(f"{path.name}.py")]


def imports_of(path):
    """The names under `cupyops` that it imports, at any depth of its code."""
    nodes = [
        n for n in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(n, ast.ImportFrom)
    ]
    names = [f"{node.module}.{alias.name}" for node in nodes for alias in node.names]
    return [name.split(".")[1:] for name in names if name.startswith("cupyops.")]


@pytest.mark.parametrize("layer", BELOW)
def test_a_layer_imports_only_those_below_it(layer):
    imported = {parts[0] for path in files_of(layer) for parts in imports_of(path) if parts[1:]}
    assert imported
    assert imported <= {layer, *BELOW[layer]}


@pytest.mark.parametrize("part", IN_COMPILER)
def test_a_part_of_the_compiler_imports_only_those_before_it(part):
    imports = [parts for path in files_of(f"compiler.{part}") for parts in imports_of(path)]
    imported = {parts[1] for parts in imports if parts[0] == "compiler"}
    assert imported
    assert imported <= set(IN_COMPILER[: IN_COMPILER.index(part) + 1])


def test_no_modules_of_the_compiler_and_the_runtime_form_a_circle():
    paths = [*files_of("compiler"), *files_of("runtime")]
    modules = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in paths}
    needs = {
        name: {(*parts[:n],) for parts in imports_of(path) for n in (-1, None)} & modules.keys()
        for name, path in modules.items()
    }
    assert len([*TopologicalSorter(needs).static_order()]) == len(modules)
