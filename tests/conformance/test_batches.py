"""However a batch is written, it gives what its images give one by one, in as many launches."""

import inspect
from functools import partial

import dask.array as da
import jax
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import cupyops as co
import cupyops.dask
import cupyops.jax
import cupyops.torch
from tests import backends
from tests.conformance.cases import CASES, WITH_LINEAR, Case, assert_same
from tests.images import noise, noise_pair

LAID_OUT = [case for case in CASES if "layout" in inspect.signature(case.function).parameters]
EVERY_FORM = [*CASES, Case(co.mode_seeking_loss, {"form": "batch"})]
SHAPE = (2, 3, 11, 14)


def training(case, inputs, upstream=None, **options):
    wrt = tuple(range(len(inputs)))
    result, pullback = co.vjp(case.function, *inputs, wrt=wrt, **case.options | options)
    return result, *pullback(1 if upstream is None else upstream(result.shape))


# Each makes (N, T, ...) of an array whose first axis is N times T long.
TWO_AXES = {
    "dense": lambda put, a: put(a.reshape(2, 3, *a.shape[1:])),
    "T outermost": lambda put, a: put(a.reshape(2, 3, *a.shape[1:]).swapaxes(0, 1)).swapaxes(0, 1),
    "gaps": lambda put, a: put(np.concatenate([a.reshape(2, 3, *a.shape[1:])] * 2, 1))[:, :3],
}


@pytest.mark.sweep(12)
@pytest.mark.parametrize("case", LAID_OUT, ids=str)
@pytest.mark.parametrize("memory", TWO_AXES)
@pytest.mark.parametrize("layout", ["CHW", "HWC"])
def test_a_layout_with_two_batch_axes(backend, case, memory, layout):
    split, count = partial(TWO_AXES[memory], backend.put), case.operator.images
    inputs = case.inputs(shape=(6, 3, 11, 14) if layout == "CHW" else (6, 11, 14, 3))
    images, sigmas = inputs[:count], list(map(backend.put, inputs[count:]))
    masks = [{}, {}]
    if "mask" in case.options:  # one for each clip, which its frames share
        mask = noise((2, 1, *images[0].shape[1:])) > 0.3
        if case.operator.parameters or "luma" in case.options:  # which have no mask for each colour
            mask = mask.take([0], 2 + layout.index("C"))
        masks = [{"mask": backend.put(m)} for m in (mask.repeat(3, 0)[:, 0], mask)]

    def upstream(shape):
        return backend.put(noise(shape))

    def split_upstream(shape):
        return split(noise((6, *shape[2:]))) if shape else upstream(shape)

    merged = [*map(backend.put, images), *sigmas]
    expected = training(case, merged, upstream, layout=f"N{layout}", **masks[0])
    actual = training(
        case, [*map(split, images), *sigmas], split_upstream, layout=f"NT{layout}", **masks[1]
    )
    expected = [e.reshape(2, 3, *e.shape[1:]) if e.ndim else e for e in map(backend.get, expected)]
    assert_same(list(map(backend.get, actual)), expected)


@pytest.mark.parametrize("case", LAID_OUT, ids=str)
def test_two_batch_axes_in_the_adapters(case):
    inputs = case.inputs(shape=(2, *SHAPE))
    two_axes = Case(case.function, case.options | {"layout": "NTCHW"})
    expected = two_axes.in_front_end(co)(*inputs)
    with jax.default_device(jax.devices("cpu")[0]):
        results = [two_axes.in_front_end(cupyops.jax)(*inputs)]
    results.append(two_axes.in_front_end(cupyops.torch)(*map(torch.tensor, inputs)))
    if case.operator.region:
        lazy = [da.from_array(a, (1, 1, 3, 6, 14, 2)[: a.ndim]) if a.ndim else a for a in inputs]
        results.append(two_axes.in_front_end(cupyops.dask)(*lazy))
    assert_same(list(map(np.asarray, results)), [expected] * len(results))


def test_a_guide_needs_both_batch_axes():
    with pytest.raises(ValueError, match="they differ in batch size"):
        co.joint_bilateral(noise((2, 3, 9, 9)), noise((3, 2, 9, 9)), 1, 1, layout="NTHW")


# For each vmap from the outermost: its length, and which inputs it maps.
MAPPINGS = {
    "all": [(3, lambda i: True)],
    "the first": [(3, lambda i: i == 0)],
    "the last": [(2, lambda i: i == -1)],
    "nested": [(2, lambda i: True), (3, lambda i: True)],
    "every pair": [(2, lambda i: i == 0), (3, lambda i: i == -1)],
}


def mapped_call(case, mapping, module):
    """Return a function of the inputs and perhaps a mask; its arguments; each vmap's axes; and the
    arguments of each single call, by its index."""
    lengths, masked = tuple(length for length, _ in mapping), "mask" in case.options

    def single(index):
        seed = sum(3**level * i for level, i in enumerate(index))
        inputs = case.inputs(seed, SHAPE)
        return [*inputs, noise(SHAPE[2:], seed=seed) > 0.3] if masked else inputs

    count = len(single([0] * len(mapping)))
    axes = [
        tuple(0 if maps(i) or maps(i - count) else None for i in range(count))
        for _, maps in mapping
    ]

    def part(i, index):
        return single([n if level[i] == 0 else 0 for n, level in zip(index, axes, strict=True)])[i]

    calls = {index: [part(i, index) for i in range(count)] for index in np.ndindex(lengths)}
    stacks = []
    for i in range(count):
        parts = [call[i] for call in calls.values()]
        whole = np.reshape(parts, lengths + parts[0].shape)
        stacks.append(whole[(*[slice(None) if level[i] == 0 else 0 for level in axes], ...)])

    def function(*inputs):
        options = case.options | ({"mask": inputs[-1]} if masked else {})
        return getattr(module, case.operator.name)(*inputs[: count - masked], **options)

    return function, stacks, axes, calls


def one_by_one(backend, case, calls):
    """Return the result and the gradients of its sum, stacked."""
    count, results = len(case.operator.inputs), []
    for call in calls.values():
        arrays = list(map(backend.put, call))
        mask = {"mask": arrays[count]} if arrays[count:] else {}
        results.append(list(map(backend.get, training(case, arrays[:count], **mask))))
    lengths = tuple(n + 1 for n in max(calls))
    return [np.reshape(each, lengths + each[0].shape) for each in zip(*results, strict=True)]


def assert_close(actual, expected):
    """Sums over a stack are taken in other parts than those of one call."""
    for a, e in zip(actual, expected, strict=True):
        assert a.shape == e.shape
        np.testing.assert_allclose(a, e, atol=2e-5 * np.abs(e).max())


@pytest.mark.sweep(14)
@pytest.mark.parametrize("case", EVERY_FORM, ids=str)
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_torch_vmap(backend, request, monkeypatch, case, mapping):
    function, stacks, axes, calls = mapped_call(case, MAPPINGS[mapping], cupyops.torch)
    expected, count = one_by_one(backend, case, calls), len(case.operator.inputs)
    if backend.name == "emulated":
        backends.emulate_tensors(request.getfixturevalue("emulator"), monkeypatch)
    tensors = [torch.tensor(a, device="cuda" if backend.name == "cuda" else "cpu") for a in stacks]

    def loss(*inputs):
        return (result := function(*inputs)).sum(), result

    plain, step = function, torch.func.grad(loss, (*range(count),), has_aux=True)
    for level in reversed(axes):
        plain, step = torch.vmap(plain, level), torch.vmap(step, level)
    gradients, result = step(*tensors)
    assert_close([t.cpu().numpy() for t in (result, *gradients)], expected)

    # With autograd outside, a shared input gets the sum of its gradients.
    leaves = [tensor.requires_grad_() for tensor in tensors[:count]]
    gradients = torch.autograd.grad(plain(*tensors).sum(), leaves)
    shared = [tuple(k for k, level in enumerate(axes) if level[i] is None) for i in range(count)]
    sums = [each.sum(over) for each, over in zip(expected[1:], shared, strict=True)]
    assert_close([t.cpu().numpy() for t in gradients], sums)


@pytest.mark.sweep(12)
@pytest.mark.parametrize("case", EVERY_FORM, ids=str)
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_jax_vmap(backend, jax_device, case, mapping):
    function, stacks, axes, calls = mapped_call(case, MAPPINGS[mapping], cupyops.jax)

    def loss(*inputs):
        return (result := function(*inputs)).sum(), result

    step = jax.grad(loss, (*range(len(case.operator.inputs)),), has_aux=True)
    for level in reversed(axes):
        step = jax.vmap(step, level)
    gradients, result = jax.jit(step)(*jax.device_put(stacks, jax_device))
    assert_close(list(map(np.asarray, (result, *gradients))), one_by_one(backend, case, calls))


@pytest.mark.sweep(5)
@pytest.mark.parametrize("backend", ["emulated"], indirect=True)
@pytest.mark.parametrize("case", EVERY_FORM, ids=str)
def test_launches_do_not_grow_with_a_vmap(jax_device, emulator, monkeypatch, case):
    backends.emulate_tensors(emulator, monkeypatch)
    counts = set()
    for length in (2, 5):
        stacks = [np.stack([a] * length) for a in case.inputs(shape=SHAPE)]
        in_torch, in_jax = (case.in_front_end(module) for module in (cupyops.torch, cupyops.jax))
        emulator.launched.clear()
        torch.vmap(torch.func.grad(lambda *a, f=in_torch: f(*a).sum()))(*map(torch.tensor, stacks))
        step = jax.vmap(jax.grad(lambda *a, f=in_jax: f(*a).sum()))
        step(*jax.device_put(stacks, jax_device)).block_until_ready()
        # Whether a resize needs a launch for its weights depends on its size.
        counts.add(sum(each.kernel.name != "resample_weights" for each in emulator.launched))
    assert len(counts) == 1


@pytest.mark.sweep(5)
@pytest.mark.parametrize("case", WITH_LINEAR, ids=str)
def test_an_empty_vmap(device, case):
    function, inputs = (
        case.in_front_end(cupyops.torch),
        [torch.tensor(a, device=device) for a in case.inputs()],
    )
    empty = [tensor.new_empty((0, *tensor.shape)) for tensor in inputs]
    assert torch.vmap(function)(*empty).shape == (0, *function(*inputs).shape)
    assert (
        torch.vmap(torch.func.grad(lambda *a: function(*a).sum()))(*empty).shape == empty[0].shape
    )


@pytest.mark.sweep(6)
@pytest.mark.parametrize("case", WITH_LINEAR, ids=str)
def test_batched_upstream_gradients_in_torch(device, case):
    leaves = [torch.tensor(a, device=device, requires_grad=True) for a in case.inputs(shape=SHAPE)]
    function = case.in_front_end(cupyops.torch)
    result = function(*leaves)
    upstream = torch.tensor(noise((3, *result.shape)), device=device)
    each = [torch.autograd.grad(result, leaves, u, retain_graph=True) for u in upstream]
    expected = [torch.stack(parts).cpu().numpy() for parts in zip(*each, strict=True)]
    old = torch.autograd.grad(result, leaves, upstream, is_grads_batched=True)
    new = torch.vmap(torch.func.vjp(function, *[leaf.detach() for leaf in leaves])[1])(upstream)
    for gradients in (old, new):
        assert_close([t.cpu().numpy() for t in gradients], expected)


def test_vectorised_jacobians_in_torch(device):
    x, y = (torch.tensor(a, device=device) for a in noise_pair((5, 6)))
    jacobian, smaller = (
        torch.autograd.functional.jacobian,
        partial(cupyops.torch.resize, size=(3, 4)),
    )
    for function in (
        smaller,
        lambda x: cupyops.torch.ssim(x, y, window=3, reduction="none"),
        lambda x: cupyops.torch.bilateral(x, 1.0, 0.3),
    ):
        torch.testing.assert_close(jacobian(function, x, vectorize=True), jacobian(function, x))
    expected = jacobian(smaller, x)
    torch.testing.assert_close(
        jacobian(smaller, x, vectorize=True, strategy="forward-mode"), expected
    )
    torch.testing.assert_close(torch.func.jacfwd(smaller)(x), expected)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_compiled_vmap(case):
    torch.compiler.reset()
    function, inputs = case.in_front_end(cupyops.torch), case.inputs(shape=SHAPE)
    mapped = torch.vmap(function, (0, *[None] * (len(inputs) - 1)))
    leaves = [
        torch.tensor(a, requires_grad=True)
        for a in (np.stack([inputs[0], inputs[0] ** 2]), *inputs[1:])
    ]
    compiled = torch.compile(mapped, fullgraph=True, backend="aot_eager")
    actual, expected = (
        [(r := f(*leaves)).detach(), *torch.autograd.grad(r.sum(), leaves)]
        for f in (compiled, mapped)
    )
    assert_close([t.numpy() for t in actual], [t.numpy() for t in expected])


def assert_stays_in_place(function, kind, inputs, sharded):
    """Shard the first axis of those inputs over two devices, and compare a step with one on one."""

    def step(*arrays):
        result, pullback = jax.vjp(function, *arrays)
        return result, *pullback(jax.numpy.ones_like(result))

    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu"))
    specs = [PartitionSpec("data") if i in sharded else PartitionSpec() for i in range(len(inputs))]
    arrays = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(inputs, specs, strict=True)]
    expected = step(*jax.device_put(inputs, jax.devices("cpu")[0]))
    with jax.set_mesh(mesh) if kind == AxisType.Explicit else jax.default_device(None):
        compiled = jax.jit(step).lower(*arrays).compile()
        actual = compiled(*arrays)
    assert not any(move in compiled.as_text() for move in ("all-gather", "all-to-all", "permute"))
    assert actual[1].sharding.shard_shape(inputs[0].shape)[0] == len(inputs[0]) // 2
    assert_close(list(map(np.asarray, actual)), list(map(np.asarray, expected)))


MASKED_MEANS = [
    Case(co.ssim, {"window": 5, "mask": lambda x: x[:, :1] > 0.3}),
    Case(co.l1_ssim_loss, {"window": 5, "padding": "valid", "mask": lambda x: x > 0.6}),
    Case(co.l1_ssim_loss, {"window": 5, "data_range": 2, "mask": lambda x: noise(x.shape[-2:])}),
    Case(co.l1_ssim_loss, {"window": 5, "masking": "zero", "mask": lambda x: x[:, 0] > 0.6}),
    Case(co.psnr, {"mask": lambda x: x[:, 0] > 0.6}),
]


@pytest.mark.sweep(10)
@pytest.mark.parametrize("case", [*WITH_LINEAR, *MASKED_MEANS], ids=str)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch_stays_in_place(case, kind):
    inputs = case.inputs(shape=(4, 3, 11, 14))
    images = [i for i, array in enumerate(inputs) if array.ndim]
    assert_stays_in_place(case.in_front_end(cupyops.jax), kind, inputs, images)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("case", [*CASES, *MASKED_MEANS], ids=str)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch_with_targets_that_are_not(case, kind):
    inputs = case.inputs(shape=(4, 3, 11, 14))
    function = case.in_front_end(cupyops.jax)
    assert_stays_in_place(lambda x: function(x, *inputs[1:]), kind, inputs[:1], [0])


@pytest.mark.sweep(6)
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_vmap_stays_in_place(case, kind):
    """Each call has a batch of three, which two devices cannot share."""
    x, *others = case.inputs(shape=(3, 3, 11, 14))
    mapped = jax.vmap(case.in_front_end(cupyops.jax), (0, *[None] * len(others)))
    assert_stays_in_place(mapped, kind, [np.stack([x, x**2]), *others], [0])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_vmap_over_a_sharded_batch_stays_in_place(kind):
    def losses(x, y):
        return jax.vmap(lambda gain: cupyops.jax.ssim(cupyops.jax.resize(gain * x, (9, 8)), y))(
            np.float32([1, 0.5, 0.2])
        )

    assert_stays_in_place(losses, kind, [noise((4, 3, 11, 14)), noise((4, 3, 9, 8))], [0, 1])


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_gradient_that_does_not_depend_on_the_sharded_batch(transform):
    gradient, x = jax.grad(lambda x: cupyops.jax.resize(x, (9, 8)).sum()), noise((4, 3, 11, 14))
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    actual = transform(gradient)(jax.device_put(x, NamedSharding(mesh, PartitionSpec("data"))))
    assert_close([np.asarray(actual)], co.vjp(co.resize, x, (9, 8))[1](1))
    assert actual.sharding.shard_shape(x.shape)[0] == len(x) // 2
