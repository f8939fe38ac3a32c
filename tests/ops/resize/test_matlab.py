"""A symmetric border, and a size together with a scale factor, which give MATLAB's imresize."""

from math import ceil
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyops as co
import cupyops.dask
import cupyops.jax
import cupyops.torch
from cupyops.ops.resize.weights import FILTERS
from tests.images import noise
from tests.ops.resize.test_options import assert_matches_definition

MATLAB = np.load(Path(__file__).parents[2] / "data/matlab_resize.npz")
FACTORS = {"quarter": 0.25, "third": 1 / 3, "seven_tenths": 0.7, "double": 2}


def imresize(module, x, factor):
    size = [ceil(factor * n) for n in x.shape]
    return module.resize(x, size, scale_factor=factor, mode="bicubic", border="symmetric")


@pytest.mark.parametrize("name", FACTORS)
def test_matlabs_numbers(backend, name):
    actual = backend.get(imresize(co, backend.put(MATLAB["x"]), FACTORS[name]))
    np.testing.assert_allclose(actual, MATLAB[name], rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", FACTORS)
def test_matlabs_numbers_in_the_adapters(name):
    x = MATLAB["x"]
    for module, image in (
        (cupyops.torch, torch.tensor(x)),
        (cupyops.jax, x),
        (cupyops.dask, da.from_array(x, 7)),
    ):
        actual = imresize(module, image, FACTORS[name])
        np.testing.assert_allclose(actual, MATLAB[name], rtol=0, atol=2e-6)


@given(
    length=st.integers(1, 30),
    size=st.integers(1, 40),
    eighths=st.sampled_from([1, 2, 4, 8, 16]),
    mode=st.sampled_from([*FILTERS]),
    antialias=st.booleans(),
)
def test_a_symmetric_border_is_a_symmetric_padding(length, size, eighths, mode, antialias):
    x, factor, margin = noise(length, "float64"), eighths / 8, 400
    options = {"scale_factor": factor, "mode": mode}
    options["antialias"] = antialias or mode not in ("bilinear", "bicubic")
    padded = co.resize(np.pad(x, margin, "symmetric"), **options)
    expected = padded[int(margin * factor) :][:size]
    actual = co.resize(x, size, border="symmetric", **options)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


FILTERS_AND_BORDERS = [
    ("bicubic", True, "symmetric"),
    ("box", True, "symmetric"),
    ("bicubic", False, "symmetric"),
    ("bilinear", False, "symmetric"),
    ("bicubic", False, "drop"),
    ("nearest", False, "drop"),
    ("lanczos", True, "drop"),
]


@pytest.mark.sweep(4)
@pytest.mark.parametrize(("mode", "antialias", "border"), FILTERS_AND_BORDERS)
def test_sizes_that_fall_short_of_the_edge_or_pass_it(backend, mode, antialias, border):
    rng, options = np.random.default_rng(0), {"mode": mode, "antialias": antialias}
    for _ in range(40):
        shape = np.exp(rng.uniform(0, 5, 2)).astype(int)
        factors = np.exp(rng.uniform(-3.5, 1, 2))
        farthest = 1 if antialias and border == "drop" else 2.5
        share = rng.choice([1, rng.uniform(0.3, farthest)])
        size = np.ceil(shape * factors * share).astype(int)
        x = backend.put(noise((2, *shape), "float64"))
        assert_matches_definition(backend, x, size, scale_factor=factors, border=border, **options)


@settings(max_examples=30)
@given(sides=st.lists(st.integers(1, 50), min_size=4, max_size=4))
def test_bytes_with_a_symmetric_border(backend, sides):
    x, options = noise((3, *sides[:2]), "uint8"), {"mode": "bicubic", "border": "symmetric"}
    actual = backend.get(co.resize(backend.put(x), sides[2:], **options))
    np.testing.assert_array_equal(actual, co.resize(x, sides[2:], **options))
    smooth = x // 2 + 64  # which no overshoot clips between the passes
    exact = co.resize(smooth.astype("f8"), sides[2:], **options)
    assert np.abs(co.resize(smooth, sides[2:], **options) - exact).max() < 1.25
