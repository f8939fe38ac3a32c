"""Seeded problems of local operators, on NumPy arrays or on uneven chunks of the same numbers."""

import dask.array as da
import numpy as np

import cupyops.proximal as px

BORDERS = ["wrap", "constant", "nearest", "reflect", "mirror", "valid"]
MARGINS = ["constant", "edge", "wrap", "reflect", "symmetric"]


def unevenly(array, random, most=4):
    """Cut the long axes at random. The first has a chunk of one element."""
    chunks = []
    for axis, n in enumerate(array.shape):
        cuts = {0, n, *random.integers(0, n, most if axis == 0 else 1).tolist()}
        cuts |= {min(sorted(cuts)[1] + 1, n)} if axis == 0 else set()
        chunks.append(tuple(np.diff(sorted(cuts)).tolist()))
    return da.from_array(array, tuple(chunks), asarray=False)


class LocalProblem:
    """With `put`, its data are Dask arrays of that function's results."""

    def __init__(self, seed, put=None):
        self._random, self._put = np.random.default_rng(seed), put
        self._cutting = np.random.default_rng(seed + 1)
        self._shape = self._pick([(150,), (110, 40), (120, 3), (100, 6, 3)])
        self.is_mlem = seed % 4 == 3
        is_complex = not self.is_mlem and self._random.random() < 0.2
        self.x = px.Variable(self._shape, complex=is_complex)
        terms = self._likelihood() if self.is_mlem else self._terms()
        self.problem = px.Problem(terms, solver="mlem" if self.is_mlem else "pc")

    def _pick(self, choices):
        return choices[self._random.integers(len(choices))]

    def _data(self, shape, low=0.5, is_complex=False):
        array = low + self._random.random(shape)
        array = array + 1j * self._random.random(shape) if is_complex else array
        return unevenly(self._put(array), self._cutting) if self._put else array

    def _likelihood(self):
        u = self._chain([self._conv, self._conv, self._pad, self._crop, self._weighted])
        counts = np.floor(9 * self._data(u.shape, 0))
        weights = [self._data(u.shape, 0) > 0.3] * self._pick([0, 1])
        fit = px.weighted_poisson_norm if weights else px.poisson_norm
        return [fit(u + 0.1, counts, *weights), px.nonneg(self.x)]

    def _terms(self):
        operators = [self._conv, self._conv, self._pad, self._crop, self._weighted, self._grad]
        operators += [self._subsampled, self._turned]
        x, u = self.x, self._chain(operators)
        misfit = u - self._data(u.shape, is_complex=x._is_complex)
        fit = self._pick(
            [
                lambda: px.sum_squares(misfit),
                lambda: px.weighted_sum_squares(misfit, self._data(u.shape, 0) > 0.4),
                lambda: px.huber(misfit, self._data(u.shape, 0.1)),
                lambda: px.norm1(misfit, c=0.1 * self._data(u.shape), gamma=0.2),
            ]
        )
        prior = self._pick(
            [
                lambda: 0.1 * px.tv(x, 1, periodic=self._pick([False, True])),
                lambda: px.tgv(x, 0.1, 0.2, 1),
                lambda: 0.1 * px.norm1(self._chain(operators)),
            ]
        )
        terms = [fit(), prior()]
        if not x._is_complex and self._pick([False, True]):
            terms.append(px.box(self._pick([x, self._conv(x)]) / 2, 0.1, 5))
        return terms

    def _chain(self, operators):
        u = self.x
        for _ in range(self._pick([1, 1, 2, 3])):
            u = self._pick(operators)(u)
        return u

    def _conv(self, u):
        taps = [min(self._pick([1, 2, 3, 4]), n) for n in u.shape[:2]]
        kernel = self._random.random(taps) + 0.1
        return px.conv(kernel / kernel.sum(), u, mode=self._pick(BORDERS))

    def _pad(self, u):
        widths = [self._random.integers(0, 4, 2) if n > 8 else (0, 0) for n in u.shape]
        return px.pad(u, np.array(widths), self._pick(MARGINS))

    def _crop(self, u):
        step = self._pick([1, 1, 2]) if u.shape[0] > 50 else 1
        return u[self._pick([0, 1, 3]) : self._pick([None, -1, -4]) : step] if u.shape[0] > 9 else u

    def _weighted(self, u):
        shape = self._pick([u.shape, (u.shape[0], *[1] * (len(u.shape) - 1)), u.shape[-1:]])
        return self._pick([lambda w: w * u, lambda w: u / w])(self._data(shape))

    def _grad(self, u):
        return px.grad(u, 1, periodic=self._pick([False, True]))

    def _subsampled(self, u):
        return px.subsample(u, [self._pick([1, 2, 3]) if n > 30 else 1 for n in u.shape])

    def _turned(self, u):
        return u.T
