"""Seeded random problems, which are feasible and have a minimum."""

import numpy as np
from scipy.sparse import csr_array

from cupyops import proximal as px


class RandomProblem:
    """`terms` has a fit for each of one or two variables, some priors, and perhaps a constraint."""

    _is_alike_at_any_size = False

    def __init__(self, seed, shape=None, is_alike_at_any_size=False):
        self._is_alike_at_any_size = is_alike_at_any_size
        self._random = random = np.random.default_rng(seed)
        self._shape = shape or self._pick([(23,), (7, 9), (8, 6), (5, 6, 3)])
        self._unit = self._pick([1, 1, 1e-2, 255])
        self.variables = [px.Variable(self._shape) for _ in range(self._pick([1, 1, 1, 2]))]
        self.terms = [self._fit(x) for x in self.variables]
        for _ in range(random.integers(1, 3)):
            self.terms += self._prior(px.sum(self.variables[: random.integers(1, 3)]))
        self.terms += self._constraint(self._pick(self.variables))

    def _pick(self, options):
        return options[self._random.integers(len(options))]

    def _uniform(self, low, high, shape=None):
        own = self._is_alike_at_any_size and shape is not None
        random = np.random.default_rng(self._random.integers(99)) if own else self._random
        return random.uniform(low, high, shape)

    def _seen(self, x):
        kernel = self._uniform(0, 1, self._pick([2, 3, 5]))
        return self._pick(
            [
                lambda: x,
                lambda: self._uniform(0.5, 2, x.shape) * x,
                lambda: (self._uniform(0, 1, x.shape) < 0.6) * x,
                lambda: px.conv(kernel / kernel.sum(), x),
                lambda: px.subsample(px.conv_nofft(kernel / kernel.sum(), x), 2),
            ]
        )()

    def _fit(self, x):
        unit, seen = self._unit, self._seen(x)
        b = unit * self._uniform(0, 1, seen.shape)
        weight = self._uniform(0, 2, seen.shape).round()
        return self._pick(
            [
                lambda: px.sum_squares(seen - b) / unit,
                lambda: px.sum_squares(seen, beta=-2, b=-2 * b, gamma=0.1, d=unit**2) / unit,
                lambda: px.weighted_sum_squares(seen - b, weight) / unit,
                lambda: px.norm1(seen - b),
                lambda: px.weighted_norm1(seen, weight, b=b, c=0.01 * weight),
                lambda: px.huber(seen - b, 0.1 * unit) / unit,
                lambda: px.poisson_norm(seen + unit / 10, b, d=float(np.sum(b * np.log(b) - b))),
            ]
        )()

    def _prior(self, x):
        unit, weight, dims = self._unit, 10 ** self._uniform(-1.7, -0.7), min(len(x.shape), 2)
        return self._pick(
            [
                lambda: [weight * px.tv(x, dims)],
                lambda: [weight * px.tv(x, dims, isotropic=False)],
                lambda: [weight * px.group_norm1(px.grad(x, dims), self._coupled(x, dims))],
                lambda: [weight * px.huber(px.grad(x, dims), 0.05 * unit) / unit],
                lambda: [weight * px.sum_squares(px.grad(x, dims)) / unit],
                lambda: [weight * px.norm1(x)],
                lambda: [weight * px.group_norm1(x, self._group(x))],
                lambda: px.tgv(x, weight, 2 * weight, dims),
            ]
        )()

    def _group(self, x):
        return 0

    def _coupled(self, x, dims):
        return range(dims, len(x.shape) + 1)

    def _constraint(self, x):
        unit, mask = self._unit, self._uniform(0, 1, x.shape) < 0.8
        return self._pick(
            [
                [],
                [],
                [px.nonneg(x)],
                [px.nonneg(0.6 * unit - 2 * x)],
                [px.box(x, 0.2 * unit, 0.7 * unit)],
                [px.masked_nonneg(x, mask)],
                [px.box(px.grad(x), -0.1 * unit, 0.1 * unit)],
            ]
        )


class LocalProblem(RandomProblem):
    """Every operator is a small stencil. A last axis of 3 holds colours."""

    def _seen(self, x):
        kernel = self._uniform(0, 1, [self._pick([1, 2, 3, 3, 4]) for _ in x.shape[:2]])
        kernel /= kernel.sum()
        weights = self._uniform(0, 2, x.shape[self._pick([0, -1]) :]).round()
        mixed = self._uniform(0, 1, (3, 3))
        return self._pick(
            [
                lambda: weights * x,
                lambda: px.conv(kernel, x),
                lambda: px.conv_nofft(kernel, x),
                lambda: weights * px.conv_nofft(kernel, x) + x,
                lambda: px.conv([1, 2], px.conv_nofft(kernel, weights * x)),
                lambda: px.pxwise_matrixmult(mixed, x) if x.shape[-1] == 3 else x,
            ]
        )()

    def _group(self, x):
        return [-1] if x.shape[-1] <= 3 else []

    def _coupled(self, x, dims):
        return [-2, -1] if x.shape[-1] <= 3 else [-1]


class WildProblem(RandomProblem):
    """Between them these hold every operator and function, with weights from 1e-7 to 1e7, on data
    that may lie far from 0. A weight is on the fit, on the priors, or on each.

    `twins` has a built-in function for each one of the user's.
    """

    def __init__(self, seed):
        self._random = np.random.default_rng([1, seed])
        self._unit = unit = self._pick([1, 1, 1e-2, 255])
        self._offset = unit * self._pick([0, 0, 1, 10, 100])
        shape = self._pick([(7, 9), (8, 6), (4, 5, 3)])
        steps = np.indices(shape)[0] > shape[0] / 2
        self._truth = self._offset + unit * (0.5 * steps + self._uniform(0.1, 0.5, shape))
        self.twins = {}
        x = px.Variable(shape)
        fit, priors = self._fit(x), [*self._prior(x), *self._extra(x)]
        weights = 10 ** self._uniform(-7, 7, 2)
        weights = np.array(self._pick([(weights[0], 1), (1, weights[1]), weights]))
        self.is_moderate = bool((abs(np.log10(weights)) <= 4).all())
        self.terms = [self._scaled(weights[0], fit), *[self._scaled(weights[1], p) for p in priors]]
        self.terms += self._constraint(x)

    def _scaled(self, weight, fn):
        scaled = float(weight) * fn
        if fn in self.twins:
            self.twins[scaled] = float(weight) * self.twins[fn]
        return scaled

    def _seen(self, x):
        kernel = self._uniform(0.1, 1, self._pick([(3,), (2, 2), (3, 3)]))
        kernel /= kernel.sum()
        columns = x.shape[-1]
        places = np.array([self._random.integers(0, n, 40) for n in x.shape])
        motion = np.eye(3) + self._uniform(-1, 1, (3, 3)) * [[0.1], [0.1], [0]]

        def roll(source, target):
            target[...] = source + 0.5 * source[::-1]

        return self._pick(
            [
                lambda: x,
                lambda: px.scale(-3, x),
                lambda: px.mul_elemwise(self._uniform(0.5, 2, x.shape), x),
                lambda: (self._uniform(0, 1, x.shape) < 0.6) * x,
                lambda: px.conv(kernel, x),
                lambda: px.subsample(px.conv_nofft(kernel, x), 2),
                lambda: px.uneven_subsample(x, places),
                lambda: px.pxwise_matrixmult(self._uniform(0, 1, (columns + 2, columns)), x),
                lambda: px.mul_color(px.reshape(x, (-1, 3)), self._pick(["opp", "yuv"])),
                lambda: px.warp(x, motion),
                lambda: px.resize(x, (3, 4), self._pick(["bilinear", "bicubic"])),
                lambda: px.vstack([px.subsample(x, 2), px.conv(kernel, x)]),
                lambda: px.hstack([x, px.transpose(px.conv(kernel, x), range(len(x.shape))[::-1])]),
                lambda: px.sum([x, px.conv_nofft(kernel, x)]),
                lambda: px.LinOpFactory(x.shape, x.shape, roll, roll, self._pick([None, 1e3]))(x),
            ]
        )()

    def _fit(self, x):
        unit, seen = self._unit, self._seen(x)
        x.value = self._truth
        clean, x.value = seen.value, None
        b = self._random.normal(clean, unit * self._pick([0.01, 0.1, 0.3]))
        weight = self._uniform(0, 2, seen.shape).round()
        counts = self._random.poisson(20 * abs(clean) / unit)
        rate = 20 / unit * np.sign(clean) * seen + 1
        return self._pick(
            [
                lambda: px.sum_squares(seen - b) / unit,
                lambda: px.sum_squares(seen, beta=-2, b=-2 * b, d=unit**2) / unit,
                lambda: px.weighted_sum_squares(seen - np.where(weight, b, 1e6), weight) / unit,
                lambda: px.norm1(seen - b),
                lambda: px.weighted_norm1(seen, weight, b=b),
                lambda: px.group_norm1(seen - b, -1),
                lambda: px.huber(seen - b, 0.1 * unit) / unit,
                lambda: px.poisson_norm(rate, counts) * unit / 20,
                lambda: px.weighted_poisson_norm(rate, counts, weight.clip(0, 1)) * unit / 20,
                lambda: self._smooth(seen - b),
            ]
        )()

    def _smooth(self, misfit):
        fn = px.diff_fn(misfit, lambda z: (z * z).sum(), lambda z: 2 * z) / self._unit
        self.twins[fn] = px.sum_squares(misfit) / self._unit
        return fn

    def _prior(self, x):
        unit, centred = self._unit, x - self._offset
        edges = self._uniform(0.2, 1, (*x.shape, 1))
        return self._pick(
            [
                lambda: [px.tv(x, 2)],
                lambda: [px.tv(x, 2, isotropic=False)],
                lambda: [px.weighted_group_norm1(px.grad(x, 2), -1, edges)],
                lambda: [px.huber(px.grad(x, 2), 0.05 * unit) / unit],
                lambda: [px.sum_squares(px.grad(x, 2)) / unit],
                lambda: [px.norm1(centred)],
                lambda: [px.group_norm1(centred, 0)],
                lambda: [px.zero_prox(centred, gamma=1, c=-unit) / unit],
                lambda: [*px.tgv(x, 1, 2, 2)],
            ]
        )()

    def _extra(self, x):
        """Perhaps a linear cost, which a constraint keeps bounded."""
        if self._uniform(0, 1) < 0.9:
            return []
        return [0.1 * px.sum_entries(x - self._offset), px.nonneg(x - self._offset)]

    def _constraint(self, x):
        """A flat image meets each, and the truth may not."""
        unit, offset = self._unit, self._offset
        mask = self._uniform(0, 1, x.shape) < 0.8
        return self._pick(
            [
                [],
                [],
                [],
                [px.nonneg(x - offset)],
                [px.weighted_nonneg(offset + 0.6 * unit - x, mask)],
                [px.box(x, offset + 0.2 * unit, offset + 0.7 * unit)],
                [px.masked_nonneg(x - offset, mask)],
                [px.box(px.grad(x), -0.3 * unit, 0.3 * unit)],
            ]
        )


class SpecialProblem(WildProblem):
    """These hold the NumPy-like operators and the functions that couple elements. Of each four
    seeds, one suits "cg", one "fista", one "mlem", and one mostly none of them."""

    def __init__(self, seed):
        self._kind = ["cg", "fista", "mlem", "any"][seed % 4]
        super().__init__(seed)

    def _seen(self, x):
        kernel, flat = self._uniform(0.1, 1, (3, 2)), x.ravel()
        kernel /= kernel.sum()
        matrix = self._uniform(0, 1, (x.size + 9, x.size))
        borders = ["constant", "nearest", "reflect", "mirror", "valid"]
        return self._pick(
            [
                lambda: x[1:, ::-1],
                lambda: px.pad(x, 1, self._pick(["constant", "edge", "wrap", "reflect"])),
                lambda: px.broadcast_to(x, (2, *x.shape)),
                lambda: px.vstack([x.sum(0), x.sum(1), x.sum()]),
                lambda: matrix / x.size @ flat,
                lambda: csr_array(matrix * (matrix < 0.1)) @ flat,
                lambda: px.conv(kernel, x, axes=(1, 0), mode=self._pick(borders)),
                lambda: px.conv(np.ones((5, 5)) / 25, x, mode=self._pick(borders[:4])),
                lambda: px.resize(x, 4, axes=1),
            ]
        )()

    def _fit(self, x):
        fits = {"cg": px.sum_squares, "fista": (px.sum_squares, px.huber), "mlem": px.poisson_norm}
        while True:
            fit = super()._fit(x)
            if isinstance(fit, fits.get(self._kind, px.ProxFn)):
                return fit

    def _prior(self, x):
        unit, centred = self._unit, x - self._offset
        slopes = px.grad(x, axes=(1, 0), spacing=(1, 2), periodic=self._pick([False, True]))
        priors = [
            lambda: [px.sum_squares(slopes) / unit],
            lambda: [px.sum_squares(centred) / unit],
            lambda: [px.huber(slopes, 0.05 * unit) / unit],
            lambda: [px.tv(x, axes=(0, 1), spacing=(2, 1), periodic=True)],
            lambda: [*px.tgv(x, 1, 2, axes=1)],
            lambda: [px.nuclear_norm(centred.reshape(x.shape[0], -1))],
            lambda: [px.nuclear_norm(slopes.reshape(3, -1, 2), (0, 2))],
        ]
        count = {"cg": 2, "fista": 3, "mlem": 0}.get(self._kind, len(priors))
        return self._pick(priors[:count])() if count else []

    def _extra(self, x):
        return []

    def _constraint(self, x):
        unit, centred = self._unit, x - self._offset
        if self._kind in ("cg", "mlem"):
            return [px.nonneg(x)] if self._kind == "mlem" else []
        ball = px.ball(centred, 0.3 * unit * x.size**0.5)
        simplex = px.simplex(centred / (0.5 * unit * x.shape[0]), 0)
        choices = [
            [],
            [px.nonneg(centred)],
            [px.box(centred[::-1], 0, 0.6 * unit)],
            [ball],
            [simplex],
        ]
        if self._kind == "any":
            choices += [[ball, px.nonneg(centred)], [simplex, px.box(centred, 0, 0.7 * unit)]]
        return self._pick(choices)


class ComplexProblem(WildProblem):
    """Complex data under a complex variable, or at every fourth seed a real one. Weights lie from
    1e-4 to 1e4."""

    def __init__(self, seed):
        self._random = np.random.default_rng([2, seed])
        self._unit, self.twins, self.is_moderate = self._pick([1, 1, 1e-2, 255]), {}, True
        x = px.Variable(self._pick([(4, 8), (8, 6), (4, 4, 2)]), complex=seed % 4 > 0)
        truth = self._unit * (0.5 * (np.indices(x.shape)[0] > 1) + self._uniform(0.1, 0.5, x.shape))
        self._truth = truth * np.exp(1j * self._uniform(0, 1, x.shape)) if seed % 4 else truth
        weight = 10 ** self._pick([self._uniform(-4, 4), self._uniform(-2, 0)])
        self.terms = [self._fit(x), *[self._scaled(weight, each) for each in self._prior(x)]]
        ball = px.ball(x, 0.4 * self._unit * x.size**0.5)
        self.terms += self._pick([[], [], [], [ball], [px.nonneg(px.real(x))]])

    def _complex(self, *shape):
        return self._random.normal(0, 0.7, (*shape, 2)) @ [1, 1j]

    def _seen(self, x):
        mask, maps = self._uniform(0, 1, x.shape) < 0.6, self._complex(4, *x.shape) / 2
        coils = maps * px.broadcast_to(x, maps.shape)

        def turn(factor):
            return lambda source, target: np.copyto(target, source + factor * source[::-1])

        return self._pick(
            [
                lambda: x,
                lambda: (1 + self._complex(*x.shape) / 3) * x,
                lambda: mask * px.fft(x, centered=True),
                lambda: mask * px.ifft(x, 1),
                lambda: mask * px.fft(coils, (1, 2), centered=True),
                lambda: px.fft(coils, (1, 2))[:, ::2],
                lambda: px.conv(self._complex(3, 2) / 3, x),
                lambda: self._complex(x.size + 5, x.size) / 6 @ x.ravel(),
                lambda: x + 0.5j * px.conj(x[::-1]),
                lambda: px.LinOpFactory(x.shape, x.shape, turn(0.5j), turn(-0.5j))(x + 0j),
            ]
        )()

    def _fit(self, x):
        unit, seen = self._unit, self._seen(x)
        x.value = self._truth
        b, x.value = seen.value + unit * self._pick([0.01, 0.1]) * self._complex(*seen.shape), None
        weight = self._uniform(0, 2, seen.shape).round()
        return self._pick(
            [
                lambda: px.sum_squares(seen - b) / unit,
                lambda: px.sum_squares(seen, beta=-2, b=-2 * b, c=0.01j * unit) / unit,
                lambda: px.weighted_sum_squares(seen - np.where(weight, b, 1e6), weight) / unit,
                lambda: px.norm1(seen - b),
                lambda: px.huber(seen - b, 0.1 * unit) / unit,
                lambda: self._smooth(seen - b),
            ]
        )()

    def _smooth(self, misfit):
        fn = px.diff_fn(misfit, lambda z: (abs(z) ** 2).sum(), lambda z: 2 * z) / self._unit
        self.twins[fn] = px.sum_squares(misfit) / self._unit
        return fn

    def _prior(self, x):
        unit, name = self._unit, self._pick(["haar", "db2", "sym4"])
        return self._pick(
            [
                lambda: [px.tv(x, 2, periodic=self._pick([False, True]))],
                lambda: [px.tv(x, 2, isotropic=False)],
                lambda: [px.huber(px.grad(x, 2), 0.05 * unit) / unit],
                lambda: [px.sum_squares(x) / unit],
                lambda: [px.norm1(x)],
                lambda: [px.norm1(px.wavelet(x, name, 1, (0, 1)))],
                lambda: [px.group_norm1(2 * px.wavelet(x, name, 2, 0), 1)],
                lambda: [px.norm1(px.fft(x, centered=True))],
                lambda: [px.nuclear_norm(x.reshape(4, -1))],
                lambda: [*px.tgv(x, 1, 2, 2)],
            ]
        )()
