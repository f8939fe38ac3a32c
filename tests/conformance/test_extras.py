"""What the other cases leave out, in every front end: a loss's terms, and a grid's guide."""

from functools import partial

import dask.array as da
import jax
import numpy as np
import pytest
import torch
from jax.sharding import AxisType
from torch.utils.checkpoint import checkpoint

import cupyops as co
import cupyops.dask
import cupyops.jax
import cupyops.torch
from cupyops.ops.bilateral_grid import BILATERAL_GRID
from cupyops.ops.psnr import PSNR
from cupyops.runtime import dispatch
from cupyops.runtime.spec import dense
from tests.conformance.cases import assert_same
from tests.conformance.test_batches import assert_close, assert_stays_in_place
from tests.images import noise, noise_pair

SHAPE = (4, 3, 13, 17)
IMAGES, MASK = noise_pair(SHAPE), noise((4, 13, 17), seed=2) > 0.3
GRID = noise((4, 16, 3, 4, 5), seed=1)
GUIDE = noise((4, 13, 17), seed=3)


def terms(module, x, y, mask, **options):
    options = {"masking": "zero", "window": 5, "padding": "valid"} | options
    return module.l1_ssim_loss(x, y, mask=mask, terms=True, **options)


def guided(module, x, grid, guide):
    return (module.bilateral_grid(x, grid, guide=guide),)


def expected_terms(**options):
    """Return the results and the gradients of the first one's sum."""
    options = {"masking": "zero", "window": 5, "padding": "valid", "terms": True} | options
    results, pullback = co.vjp(co.l1_ssim_loss, *IMAGES, wrt=(0, 1), mask=MASK, **options)
    return [*results, *pullback(1)]


def expected_guided():
    result, pullback = co.vjp(co.bilateral_grid, IMAGES[0], GRID, guide=GUIDE, wrt=(0, 1, 2))
    return [result, *pullback(1)]


# The function, its inputs, how many of those have gradients, and what gives the right answer.
CALLS = {
    "terms": (terms, (*IMAGES, MASK), 2, expected_terms),
    "guide": (guided, (IMAGES[0], GRID, GUIDE), 3, expected_guided),
}
every_call = pytest.mark.parametrize(
    ("function", "inputs", "count", "expected"), CALLS.values(), ids=CALLS
)


def mapped_once(vmap, function):
    return lambda *inputs: [each[0] for each in vmap(function)(*[a[None] for a in inputs])]


TORCH_WAYS = {
    "eager": lambda f: f,
    "vmap": partial(mapped_once, torch.vmap),
    "checkpoint": lambda f: partial(checkpoint, f, use_reentrant=False),
    "compiled": lambda f: torch.compile(lambda *a: f(*a), fullgraph=True, backend="aot_eager"),
}


@every_call
@pytest.mark.parametrize("way", TORCH_WAYS)
def test_torch(device, way, function, inputs, count, expected):
    torch.compiler.reset()
    tensors = [
        torch.tensor(a, device=device, requires_grad=i < count) for i, a in enumerate(inputs)
    ]
    results = TORCH_WAYS[way](partial(function, cupyops.torch))(*tensors)
    assert [each.requires_grad for each in results] == [True, False, False][: len(results)]
    for extra in results[1:]:
        extra *= 1  # The backward pass does not read it.
    gradients = torch.autograd.grad(results[0].sum(), tensors[:count])
    assert_close([t.detach().cpu().numpy() for t in (*results, *gradients)], expected())


@every_call
def test_torch_func(device, function, inputs, count, expected):
    def loss(*tensors):
        return (results := function(cupyops.torch, *tensors))[0].sum(), results

    tensors = [torch.tensor(a, device=device) for a in inputs]
    gradients, results = torch.func.grad(loss, (*range(count),), has_aux=True)(*tensors)
    assert_close([t.cpu().numpy() for t in (*results, *gradients)], expected())
    values = mapped_once(torch.vmap, partial(function, cupyops.torch))(*tensors)
    assert_close([t.cpu().numpy() for t in values], expected()[: len(values)])


def test_the_module_gives_the_terms():
    loss = cupyops.torch.L1SSIMLoss(masking="zero", window=5, padding="valid", terms=True)
    results = loss(*map(torch.tensor, (*IMAGES, MASK)))
    assert_same([t.numpy() for t in results], expected_terms()[:3])


@every_call
@pytest.mark.parametrize("mapped", [False, True])
def test_jax(jax_device, mapped, function, inputs, count, expected):
    function = partial(function, cupyops.jax)

    def loss(*arrays):
        results = (mapped_once(jax.vmap, function) if mapped else function)(*arrays)
        # The terms add no gradient.
        return sum(each.sum() for each in results), results

    step = jax.jit(jax.grad(loss, (*range(count),), has_aux=True))
    gradients, results = step(*jax.device_put(inputs, jax_device))
    assert_close(list(map(np.asarray, (*results, *gradients))), expected())


def test_traced_numbers_beside_a_pair_in_jax():
    def loss(weight, high):
        return terms(
            cupyops.jax, *IMAGES, MASK, ssim_weight=weight, data_range=(-1, high), luma=True
        )

    expected = expected_terms(ssim_weight=0.3, data_range=(-1, 2), luma=True)[:3]
    assert_close(list(map(np.asarray, jax.jit(loss)(0.3, 2.0))), expected)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("options", [{}, {"masking": "weight"}, {"reduction": "image"}], ids=str)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_terms_of_a_sharded_batch(kind, options):
    def together(x, y):
        loss, l1, score = terms(cupyops.jax, x, y, x[:, 0] > 0.3, **options)
        return loss + 2 * l1 + 3 * score

    assert_stays_in_place(together, kind, IMAGES, [0, 1])


@pytest.mark.parametrize("grids", [1, 4])
def test_a_sharded_batch_with_a_guide(grids):
    inputs, sharded = [IMAGES[0], GRID[:grids], GUIDE], [0, 1, 2] if grids > 1 else [0, 2]
    assert_stays_in_place(lambda *a: guided(cupyops.jax, *a)[0], AxisType.Auto, inputs, sharded)


@pytest.mark.parametrize("options", [{}, {"masking": "weight"}, {"reduction": "image"}], ids=str)
def test_the_terms_in_dask(options):
    x, y = (da.from_array(image, (3, 2, 6, 9)) for image in IMAGES)
    results = da.compute(*terms(cupyops.dask, x, y, da.from_array(MASK, 5), **options))
    assert_close(list(map(np.asarray, results)), expected_terms(**options)[:3])


@pytest.mark.parametrize("grids", [1, 4])
def test_a_tile_of_a_grid_knows_its_place(backend, grids):
    """Dask runs each chunk so, but the emulator cannot run under Dask."""
    operator, inputs = BILATERAL_GRID.on((IMAGES[0], GRID[:grids]), GUIDE)
    specs = [dense(a.shape, a.dtype.name) for a in inputs]
    part = range(4), range(4), range(5, 9), range(2, 16)
    describe, options, _ = operator.on_tile(specs, operator.options(), part)
    tiles = IMAGES[0][..., 5:9, 2:16], GRID[:grids], GUIDE[..., 5:9, 2:16]
    arrays, _, place = dispatch.gather(operator, list(map(backend.put, tiles)), options)
    (actual,) = dispatch.run(operator, describe, arrays, options, (), place)
    assert_same([backend.get(actual)], [guided(co, *inputs)[0][..., 5:9, 2:16]])


@pytest.mark.parametrize("grids", [1, 4])
def test_a_guide_in_dask(grids):
    inputs = IMAGES[0], GRID[:grids], GUIDE
    lazy = [
        da.from_array(a, chunks) for a, chunks in zip(inputs, ((3, 2, 6, 9), 2, 5), strict=True)
    ]
    assert_same([guided(cupyops.dask, *lazy)[0].compute()], guided(co, *inputs))


def test_psnr_in_dask_of_equal_images_and_of_an_empty_mask():
    x, y, mask = IMAGES[0], IMAGES[1].copy(), MASK.copy()
    y[0], mask[1] = x[0], False
    lazy = (da.from_array(image, (3, 2, 6, 9)) for image in (x, y))
    actual = cupyops.dask.psnr(*lazy, mask=mask, reduction="image").compute()
    np.testing.assert_allclose(actual, co.psnr(x, y, mask=mask, reduction="image"), 1e-6)
    assert actual[:2].tolist() == [np.inf, 0]


def test_the_map_that_dask_takes_for_psnr(backend):
    options = PSNR.options(luma=True, squares=True)
    operator, inputs = PSNR.on(IMAGES, MASK)
    actual, expected = (
        dispatch.call(operator, list(map(put, inputs)), options)
        for put in (backend.put, np.asarray)
    )
    assert_same([backend.get(actual)], [expected])
