"""Graphs for tests, and the checks that any graph must pass."""

from functools import lru_cache
from math import prod

import numpy as np
from scipy.sparse import coo_array

from cupyops import proximal as px
from cupyops.compiler import structure


def graph_t(rows, columns, random):
    """ProxImaL's check of its adjoints: super-resolution with an anisotropic second-order prior."""
    x = px.Variable((rows, columns, 2))
    w = px.Variable((*x.shape, 2))
    down, across = (k / k.sum() for k in (random.random((5, 1, 1)), random.random((1, 5, 1))))
    small = px.subsample(px.conv_nofft(across, px.conv_nofft(down, x)), (5, 5, 1))
    g = px.grad(w, 2)
    return px.vstack(
        [
            small - random.random(small.shape),
            px.pxwise_matrixmult(random.random((*x.shape, 2, 2)), px.grad(x, 2)) - w,
            g + px.transpose(g, (0, 1, 2, 4, 3)),
        ]
    )


def graph_p(side, random):
    """ProxImaL's check of its speed."""
    x = px.Variable([side, side])
    blurred = px.conv_nofft(random.random((9, 9)), x) - random.random(x.shape)
    return px.vstack([px.subsample(blurred * 5, [2, 4]), x * 10])


class RandomGraph:
    """`expression` has up to six operators on any path, and reuses its parts."""

    def __init__(self, seed, sides, most_elements, put=np.asarray, most_axes=None):
        """With `most_axes`, the graph has the same structure for any long `sides`."""
        self._random = np.random.default_rng(seed)
        self._sides = sides
        self._most = most_elements
        self._put = put
        self._most_axes = most_axes
        self._parts = [(self._variable(), 0) for _ in range(self._random.integers(1, 4))]
        depth = self._random.integers(1, 6)
        roots = [self._grow(depth) for _ in range(self._random.integers(1, 4))]
        self.expression = px.vstack(roots) if len(roots) > 1 else roots[0]

    def _pick(self, options):
        return options[self._random.integers(len(options))]

    def _variable(self):
        return px.Variable(self._shape())

    def _shape(self):
        while True:
            shape = [self._pick(self._sides) for _ in range(self._pick([1, 2, 2, 2, 3]))][
                : self._most_axes
            ]
            shape += self._pick([[], [], [1], [2], [3]])
            if prod(shape) <= self._most:
                return shape

    def _drawing(self):
        """The generator for an array, whose size then does not change the later choices."""
        return np.random.default_rng(self._random.integers(99)) if self._most_axes else self._random

    def _array(self, *shape):
        array = self._drawing().uniform(-1, 1, shape)
        return self._put(array) if self._random.random() < 0.3 else array

    def _grow(self, depth):
        earlier = [part for part, height in self._parts if height <= depth]
        if depth == 0 or self._random.random() < 0.1:
            return self._pick(earlier)
        x = self._grow(depth - 1)
        steps = [name for name in dir(self) if name.startswith("_try_")]
        while True:
            result = getattr(self, self._pick(steps))(x, depth - 1)
            if result is not None and self._is_small(result):
                self._parts.append((result, depth))
                return result

    def _is_small(self, x):
        has_few_long_axes = not self._most_axes or sum(n > 8 for n in x.shape) <= self._most_axes
        return x.size <= 4 * self._most and len(x.shape) <= 5 and has_few_long_axes

    def _kernel(self, shape):
        taps = [self._pick([1, 2, 3, 3, 4, 5, 9, 17]) for _ in shape[: self._pick([1, 2, 2, 3])]]
        return self._array(*taps) / prod(taps) ** 0.5 if prod(taps) <= 300 else self._array(2)

    def _like(self, x, depth, same):
        others = [p for p, height in self._parts if height <= depth and same(p, x)]
        return self._pick([x, *others])

    def _try_conv(self, x, depth):
        return px.conv(self._kernel(x.shape), x)

    def _try_conv_channels(self, x, depth):
        if len(x.shape) > 1:
            taps = [self._pick([1, 2, 3, 16]) for _ in x.shape[:-1][:2]]
            return px.conv(self._array(*taps, *x.shape[len(taps) :]) / 4, x, dims=len(taps))

    def _try_conv_nofft(self, x, depth):
        return px.conv_nofft(self._kernel(x.shape), x)

    def _try_grad(self, x, depth):
        return px.grad(x, self._random.integers(len(x.shape)) + 1)

    def _axes(self, x, most=3):
        order = self._random.permutation(len(x.shape)).tolist()
        return order[: self._random.integers(most) + 1]

    def _try_conv_with_borders(self, x, depth):
        """The zeros that speed a Fourier transform up follow the size, so two sizes get none."""
        axes, mode = (
            self._axes(x),
            self._pick(["constant", "nearest", "reflect", "mirror", "valid"]),
        )
        taps = [self._pick([1, 2, 3, 5, 5 if self._most_axes else 16]) for _ in axes]
        if mode == "valid":
            taps = [min(k, x.shape[axis]) for k, axis in zip(taps, axes, strict=True)]
        kernel = self._array(*taps) / prod(taps) ** 0.5
        return px.conv(kernel, x, axes=axes, mode=mode) if prod(taps) <= 300 else None

    def _try_separable_conv(self, x, depth):
        if len(x.shape) > 1:
            kernel = np.outer(*[self._random.uniform(-0.5, 0.5, k) for k in (5, 6)])
            return px.conv(kernel, x, mode=self._pick(["wrap", "nearest", "constant", "reflect"]))

    def _try_grad_with_options(self, x, depth):
        axes = self._axes(x)
        spacing = self._pick([1, 2, self._random.uniform(1, 2, len(axes))])
        return px.grad(x, axes=axes, spacing=spacing, periodic=self._pick([False, True]))

    def _try_indexing(self, x, depth):
        parts = [
            slice(None),
            slice(None, None, -1),
            slice(1, None),
            slice(2, -2),
            slice(0, None, 2),
        ]
        parts += [slice(-2, None, -3), 0, -1]
        key = [self._pick(parts[:2] if n < 5 else parts) for n in x.shape]
        result = x[(*key, *self._pick([[], [None]]))]
        return result if result.shape else None

    def _try_pad(self, x, depth):
        widths = [[self._pick([0, 0, 1, 2, 4, 20]) for _ in range(2)] for _ in x.shape[:2]]
        mode = self._pick(["constant", "edge", "wrap", "reflect", "symmetric"])
        return px.pad(x, widths + [[0, 0]] * len(x.shape[2:]), mode)

    def _try_broadcast(self, x, depth):
        return px.broadcast_to(x, [self._pick([1, 2]), *[3 if n == 1 else n for n in x.shape]])

    def _try_sum_along(self, x, depth):
        axes = self._axes(x, 2)
        total = x.sum(axes, keepdims=len(axes) == len(x.shape) or self._pick([False, True]))
        return total * (total.size / x.size) ** 0.5

    def _try_matrix(self, x, depth):
        if len(x.shape) <= 2 and x.shape[0] <= 1000:
            shape = self._pick(self._sides), x.shape[0]
            return self._array(*shape) / x.shape[0] ** 0.5 @ x

    def _try_sparse_matrix(self, x, depth):
        if len(x.shape) <= 2:
            rows, random = self._pick(self._sides), self._drawing()
            places = [random.integers(0, n, 3 * rows) for n in (rows, x.shape[0])]
            return coo_array((random.uniform(-1, 1, 3 * rows), places), (rows, x.shape[0])) @ x

    def _try_subsample(self, x, depth):
        return px.subsample(x, [self._pick([1, 2, 2, 3, 4]) for _ in x.shape])

    def _try_blur_and_subsample(self, x, depth):
        return self._try_subsample(self._pick([self._try_conv, self._try_conv_nofft])(x, 0), 0)

    def _try_uneven_subsample(self, x, depth):
        shape = self._shape()
        places = [self._drawing().integers(-1, n + 1, shape) for n in x.shape]
        return px.uneven_subsample(x, self._pick([np.array, self._put])(np.array(places)))

    def _try_matrices(self, x, depth):
        if x.shape[-1] <= 20:
            pixels = self._pick([x.shape[:-1], ()])
            return px.pxwise_matrixmult(self._array(*pixels, self._pick([1, 2, 5]), x.shape[-1]), x)

    def _try_weights(self, x, depth):
        return self._array(*[self._pick([n, n, 1]) for n in x.shape]) * x

    def _try_affine(self, x, depth):
        return self._array(*x.shape) - x * self._random.uniform(0.5, 2)

    def _try_warp(self, x, depth):
        if len(x.shape) > 1:
            matrix = np.eye(3) + self._random.uniform(-1, 1, (3, 3)) * [[0.5], [0.5], [0.02]]
            matrix = self._pick([np.array, self._put])(matrix)
            return px.warp(x, matrix, self._pick([None, [self._pick(self._sides), 5]]))

    def _try_resize(self, x, depth):
        size = [self._pick(self._sides) for _ in x.shape[: self._pick([1, 2, 3])]]
        return px.resize(x, size, self._pick(["bilinear", "bicubic", "nearest"]))

    def _try_resize_on_axes(self, x, depth):
        axes = self._axes(x, 2)
        return px.resize(x, [self._pick(self._sides) for _ in axes], axes=axes)

    def _try_transpose(self, x, depth):
        return px.transpose(x, self._random.permutation(len(x.shape)))

    def _try_reshape(self, x, depth):
        first = self._pick([n for n in range(1, 5 if self._most_axes else 40) if x.size % n == 0])
        return px.reshape(x, self._pick([(first, -1), (-1, first), x.shape[::-1]]))

    def _try_sum(self, x, depth):
        other = self._like(x, depth, lambda a, b: a.size == b.size)
        return px.sum([x, px.reshape(other, x.shape) * 0.7, *self._pick([[], [x]])])

    def _try_sum_with_stencil(self, x, depth):
        return x - 0.5 * self._try_conv_nofft(x, depth)

    def _try_vstack(self, x, depth):
        return px.vstack([x, self._like(x, depth, lambda a, b: True), *self._pick([[], [[1, 2]]])])

    def _try_hstack(self, x, depth):
        return px.hstack([x, -self._like(x, depth, lambda a, b: a.size == b.size)])

    def _try_callback(self, x, depth):
        def flip(source, target):
            target[...] = 2 * source[::-1]

        return px.LinOpFactory(x.shape, x.shape, flip, flip, 2)(x)


class ComplexGraph(RandomGraph):
    """Its variables and coefficients are real or complex, and it has the transforms too."""

    def _variable(self):
        return px.Variable(self._shape(), complex=self._pick([False, True, True]))

    def _array(self, *shape):
        if self._random.random() < 0.6:
            return super()._array(*shape)
        array = self._drawing().uniform(-0.7, 0.7, (*shape, 2)) @ [1, 1j]
        return self._put(array) if self._random.random() < 0.3 else array

    def _try_fft(self, x, depth):
        transform = self._pick([px.fft, px.ifft])
        return transform(x, self._axes(x, 4), centered=self._pick([False, True]))

    _try_fft_again = _try_fft

    def _try_wavelet(self, x, depth):
        axes, levels = self._axes(x), self._pick([1, 1, 2])
        widths = [(0, -n % 2**levels * (axis in axes)) for axis, n in enumerate(x.shape)]
        return px.wavelet(px.pad(x, widths), self._pick(["haar", "db2", "db3"]), levels, axes)

    def _try_parts(self, x, depth):
        return self._pick([px.real, px.conj, px.conj, px.imag])(x * self._pick([1j, 0.6 - 0.8j]))

    def _try_coils(self, x, depth):
        return self._array(2, *x.shape) * px.broadcast_to(x, (2, *x.shape))

    def _try_quotient(self, x, depth):
        return x / self._pick([1 + 1j, 2 + 1j * np.arange(x.shape[-1])])


def forget_schedules(monkeypatch):
    """A test that changes the generator has a cache of its own."""
    fresh = lru_cache(structure._classes_of.__wrapped__)
    monkeypatch.setattr(structure, "_classes_of", fresh)


def launches_of(programs, dtype="float32"):
    outlines = [program.lowered(dtype).outline for program in programs]
    return [step for outline in outlines for step in outline if not isinstance(step, str)]


def as_reals(owner, array):
    """Return a flat array, with both parts of each number if the expression is complex."""
    array = np.ravel(array)
    return array.astype("complex128").view("float64") if owner._is_complex else array


def from_reals(owner, reals):
    array = np.ascontiguousarray(reals, "float64")
    return (array.view("complex128") if owner._is_complex else array).reshape(owner.shape)


def vector_of(variables, reals):
    """Return a graph's vector, from the real numbers of all its variables."""
    parts = np.split(reals, np.cumsum([v._node.size for v in variables])[:-1])
    return np.concatenate([from_reals(v, p).ravel() for v, p in zip(variables, parts, strict=True)])


def matrix_of(graph):
    """Return the real matrix, in which a complex number has two rows or columns."""
    variables = graph._expr.variables()
    columns = np.eye(sum(v._node.size for v in variables))
    images = [graph.forward(vector_of(variables, column)) for column in columns]
    return np.stack([as_reals(graph._expr, image) for image in images], 1)


def assert_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def assert_matches_cpu(backend, graph, dtype, on_cpu=None):
    """Both directions, against float64. `on_cpu` is the graph with all its arrays on the host."""
    vectors = graph._noise(np.random.default_rng(0), None)
    for name, exact in zip(("forward", "adjoint"), vectors, strict=True):
        vector = exact.astype(
            np.promote_types(dtype, "complex64") if np.iscomplexobj(exact) else dtype
        )
        expected = getattr(on_cpu or graph, name)(vector.astype(exact.dtype))
        actual = backend.get(getattr(graph, name)(backend.put(vector)))
        assert (actual.real.dtype, actual.dtype.kind) == (dtype, expected.dtype.kind)
        assert actual.shape == expected.shape
        # The vector's size is 1, which also bounds the error where the result cancels to 0.
        bound = (1e-5 if dtype == "float32" else 1e-13) * max(np.abs(expected).max(), 1)
        assert np.abs(actual - expected).max() <= bound
