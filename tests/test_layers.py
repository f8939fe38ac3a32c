"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import cupyops

PACKAGE = Path(cupyops.__file__).parent
BELOW = {"runtime": set(), "ops": {"runtime"}, "proximal": {"runtime", "ops"}}
BELOW |= {adapter: {"runtime", "ops", "proximal"} for adapter in ("torch", "jax", "dask")}


@pytest.mark.parametrize("layer", BELOW)
def test_a_layer_imports_only_those_below_it(layer):
    paths = [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    modules = [node.module.split(".") for node in nodes if isinstance(node, ast.ImportFrom)]
    imported = {parts[1] for parts in modules if parts[0] == "cupyops" and parts[1:]}
    assert imported
    assert imported <= {layer, *BELOW[layer]}
