"""A call for every registered operator, made from its description, and one for a linear graph."""

import inspect
from typing import NamedTuple

import numpy as np

import cupyops as co
from cupyops import proximal as px
from cupyops.runtime.functions import OPERATORS

SHAPE = (2, 3, 20, 24)

# By the name of an option: the value that an operator gets if it has that option.
NEEDED = {"size": (9, 31), "radius": 2, "weights": (0.4, 0.6), "window": 5}
# A scan fixes the last two axes. Its sinograms have the shape of its images.
NEEDED["scan"] = co.Scan.fan(SHAPE[2:], 0.1 + np.arange(20) * np.pi / 10, 24, 50, 20, spacing=2)
# The same, all together for a second case. The mask is made from the image, in its front end.
VARIED = {"reduction": "image", "padding": "valid", "mask": lambda x: x[..., :1, :, :] > 0.3}
# Those for one more, of the operators that score the luma.
COLOURS = {
    "luma": True,
    "masking": "zero",
    "window": (3, 5),
    "data_range": (-0.5, 1.0),
    "mask": VARIED["mask"],
}
MAPS = {"reduction": "none"}  # for the scores that have one


class Case(NamedTuple):
    function: object  # of the array API
    options: dict

    def __str__(self):
        names = [name for name in ("luma", *VARIED) if name in self.options]
        varied = [name if name in ("luma", "mask") else self.options[name] for name in names]
        return "-".join([self.operator.name, *varied])

    @property
    def operator(self):
        return OPERATORS[self.function]

    def inputs(self, seed=0, shape=SHAPE):
        random = np.random.default_rng(seed)
        shape = (*shape[:-2], *SHAPE[2:]) if "scan" in self.options else shape
        images = random.random((self.operator.images, *shape), "float32")
        images[1:] = (images[1:] + images[0]) / 2  # related, so that a score is far from 0
        if self.function is co.bilateral_grid:
            images = [images[0], random.random((*shape[:-3], 12, 6, 2, 7), "float32")]
        numbers = 0.5 + random.random(self.operator.parameters, "float32")
        return [*images, *map(np.array, numbers)]

    def in_front_end(self, module):
        function = getattr(module, self.operator.name)
        return lambda *inputs: function(*inputs, **self.options_for(inputs[0]))

    def options_for(self, x):
        return {k: value(x) if k == "mask" else value for k, value in self.options.items()}

    def expected(self, backend, inputs):
        """An upstream gradient, and the array API's result and gradients for it."""
        wrt = tuple(range(len(inputs)))
        options = self.options_for(inputs[0])
        options |= {"mask": backend.put(options["mask"])} if "mask" in options else {}
        result, pullback = co.vjp(self.function, *map(backend.put, inputs), wrt=wrt, **options)
        upstream = _upstream(result.shape)
        return upstream, [*map(backend.get, (result, *pullback(backend.put(upstream))))]


class LinearCase:
    """Two variables, and fused steps on both sides of one that is not. Its batch axis is first."""

    def __init__(self):
        x, w = px.Variable((9, 11)), px.Variable((9, 11, 2))
        blurred = px.conv_nofft(np.arange(20).reshape(4, 5) / 200, x)
        self._expression = px.vstack([2 * px.resize(blurred, (4, 5)), px.grad(x) - w + 1])

    def __str__(self):
        return "linear_operator"

    def inputs(self, seed=0, shape=SHAPE):
        random = np.random.default_rng(seed)
        return [
            random.random((shape[0], *v.shape), "float32") for v in self._expression.variables()
        ]

    def in_front_end(self, module):
        return module.linear_operator(self._expression)

    def expected(self, backend, inputs):
        graph = px.CompGraph(self._expression)
        vectors = np.concatenate([each.reshape(len(each), -1) for each in inputs], 1)
        result = np.stack([graph.forward(row) for row in vectors])
        upstream = _upstream(result.shape)
        parts = np.split(np.stack([graph.adjoint(row) for row in upstream]), [99], 1)
        return upstream, [result, *[p.reshape(i.shape) for p, i in zip(parts, inputs, strict=True)]]


def _upstream(shape):
    return np.array(0.5 + np.random.default_rng(9).random(shape, "float32"), "float32")


def _cases(function):
    names = inspect.signature(function).parameters
    needed = {name: value for name, value in NEEDED.items() if name in names}
    varied, colours = ({k: v for k, v in each.items() if k in names} for each in (VARIED, COLOURS))
    others = varied, MAPS if "padding" in names else {}, colours if "luma" in names else {}
    return [Case(function, needed | more) for more in ({}, *filter(None, others))]


CASES = [case for function in OPERATORS for case in _cases(function)]
WITH_LINEAR = [*CASES, LinearCase()]


def assert_same(actual, expected):
    """To the last few bits, since a front end may add up or tile in another order."""
    assert [(a.shape, a.dtype) for a in actual] == [(e.shape, e.dtype) for e in expected]
    for a, e in zip(actual, expected, strict=True):
        assert np.abs(e).max() > 0
        assert np.abs(a - e).max() <= 2e-6 * np.abs(e).max()
