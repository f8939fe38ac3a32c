"""Seeded random problems, which are feasible and have a minimum."""

import numpy as np

from cupyops import proximal as px


class RandomProblem:
    """`terms` has a fit for each of one or two variables, some priors, and perhaps a constraint."""

    def __init__(self, seed, shape=None):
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
        return self._random.uniform(low, high, shape)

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
