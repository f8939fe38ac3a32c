"""Every operator under each of JAX's transforms gives the array API's values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import cupyops.jax
from tests import backends
from tests.conformance.cases import CASES, WITH_LINEAR, assert_same

every_case = pytest.mark.parametrize("case", WITH_LINEAR, ids=str)


def step(function):
    def run(inputs, upstream):
        result, pullback = jax.vjp(function, *inputs)
        return result, *pullback(upstream)

    return run


def second_of_a_batch(run_batch):
    def run(inputs, upstream):
        stacks = [jnp.stack([0.7 * array, array]) for array in (*inputs, upstream)]
        return [each[1] for each in run_batch(stacks[:-1], stacks[-1])]

    return run


def scanned(function):
    return lambda *stacks: jax.lax.scan(lambda _, each: (None, function(*each)), None, stacks)[1]


def behind_a_long_computation(function):
    def run(inputs, upstream):
        """The inputs are right only once a chain of matrix products is done."""
        side = 2048 if jax.default_backend() == "gpu" else 8
        matrix = jnp.eye(side) * jnp.sign(inputs[0].max())
        one = jax.lax.fori_loop(0, 200, lambda _, product: product @ matrix, matrix)[0, 0]
        return step(function)([one * array for array in inputs], upstream)

    return jax.jit(run)


WAYS = {
    "eager": step,
    "jit": lambda f: jax.jit(step(f)),
    "vmap of grad": lambda f: second_of_a_batch(jax.vmap(step(f))),
    "grad of vmap": lambda f: second_of_a_batch(jax.jit(step(jax.vmap(f)))),
    "scan": lambda f: second_of_a_batch(step(scanned(f))),
    "checkpoint": lambda f: step(jax.checkpoint(f)),
    "behind a long computation": behind_a_long_computation,
}


@pytest.mark.sweep(12)
@every_case
@pytest.mark.parametrize("way", WAYS)
def test_values_and_gradients(backend, jax_device, case, way):
    inputs = case.inputs()
    upstream, expected = case.expected(backend, inputs)
    function = case.in_front_end(cupyops.jax)
    actual = WAYS[way](function)(*jax.device_put((inputs, upstream), jax_device))
    assert {device for array in actual for device in array.devices()} == {jax_device}
    assert_same(list(map(np.asarray, actual)), expected)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("case", [c for c in CASES if c.operator.backward], ids=str)
def test_one_jitted_function_is_differentiated_by_each_input_in_turn(case):
    inputs, function = case.inputs(), jax.jit(case.in_front_end(cupyops.jax))
    upstream, (_, *expected) = case.expected(backends.on_cpu(), inputs)

    def pullback(i, transform=lambda f: f):
        of_one = transform(lambda a: function(*inputs[:i], a, *inputs[i + 1 :]))
        return jax.vjp(of_one, inputs[i])[1]

    def as_a_batch(f):
        return lambda a: jax.vmap(f)(a[None])[0]

    other = min(1, len(inputs) - 1)
    ways = [(0,), (other,), (0, as_a_batch), (other, as_a_batch), (0, jax.checkpoint)]
    actual = [np.asarray(each(upstream)[0]) for each in [pullback(*way) for way in ways]]
    assert_same(actual, [expected[way[0]] for way in ways])


@pytest.mark.sweep(5)
@every_case
def test_the_value_alone(backend, jax_device, case):
    inputs = case.inputs()
    actual = case.in_front_end(cupyops.jax)(*jax.device_put(inputs, jax_device))
    assert_same([np.asarray(actual)], case.expected(backend, inputs)[1][:1])


@pytest.mark.sweep(2)
@every_case
def test_shard_map_with_inputs_that_all_devices_share(case):
    inputs, function = case.inputs(), case.in_front_end(cupyops.jax)
    upstream, (result, first, *rest) = case.expected(backends.on_cpu(), inputs)
    sharded = jax.shard_map(
        lambda x, *others: function(x[0], *others)[None],
        mesh=Mesh(jax.devices("cpu"), "copies"),
        in_specs=(PartitionSpec("copies"), *[PartitionSpec()] * len(rest)),
        out_specs=PartitionSpec("copies"),
    )
    actual = step(sharded)([np.stack([inputs[0]] * 2), *inputs[1:]], np.stack([upstream] * 2))
    twice = [np.stack([result] * 2), np.stack([first] * 2), *[2 * each for each in rest]]
    assert_same(list(map(np.asarray, actual)), twice)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_what_is_not_supported_raises(case):
    x, *rest = case.inputs()

    def loss(x):
        return (case.in_front_end(cupyops.jax)(x, *rest) ** 2).sum()

    second = jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum())
    if case.operator.transpose:
        assert second(x).any()
        assert float(jax.jvp(loss, (x,), (x,))[1]) == pytest.approx(2 * float(loss(x)), 1e-5)
    else:
        with pytest.raises(TypeError, match="forward-mode"):
            jax.jvp(loss, (x,), (x,))
        with pytest.raises(NotImplementedError, match="no second derivative"):
            second(x)
