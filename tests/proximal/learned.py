"""Small problems with a unique solution, whose `Constant`s stand in every place that one can."""

import numpy as np
from scipy import sparse

import cupyops as co
from cupyops import proximal as px

SHAPE = (4, 6)
CASES = {}


def case(*kinds, shape=SHAPE, is_complex=False):
    """Register terms of x, of data of x's shape, and of a `Constant` for each further kind: a shape
    of positive numbers, the same as a list for complex ones, or an array. The data is fitted."""

    def register(build):
        def make(random):
            def draw(kind):
                if isinstance(kind, np.ndarray):
                    return kind
                values = random.uniform(0.5, 1, kind)
                return values * np.exp(6j * random.random(kind)) if type(kind) is list else values

            x = px.Variable(shape, complex=is_complex)
            b = px.Constant(3 * draw([*shape] if is_complex else shape) - 2)
            others = [px.Constant(draw(kind)) for kind in kinds]
            return x, [*(px.sum_squares(x - b) + build(x, *others))], [b, *others]

        CASES[build.__name__] = make
        return build

    return register


def direction_for(constant, gradient):
    """Return one that is partly along the gradient, so that the slope is far from 0."""
    random = np.random.default_rng(3).uniform(-0.3, 0.3, (*constant.shape, 2)) @ [1, 1j]
    return gradient / abs(gradient).max() + (random if constant._is_complex else random.real)


def slope_along(loss, constant, direction, step):
    value, losses = constant.value.copy(), []
    for sign in (1, -1):
        constant.value = value + sign * step * direction
        losses.append(loss())
    constant.value = value
    return (losses[0] - losses[1]) / (2 * step)


@case(())
def total_variation(x, weight):
    return weight / 3 * px.tv(x)


@case((*SHAPE, 1), (2,))
def map_of_weights(x, weights, spacing):
    return 0.2 * px.group_norm1(weights * px.grad(x, spacing=spacing), [2])


@case((), ())
def generalised_variation(x, first, second):
    return px.tgv(x, first / 4, second / 8)


@case((3, 2), SHAPE)
def deblurring(x, kernel, seen):
    return px.sum_squares(px.conv(kernel, x) - seen) + 0.1 * px.tv(x) + px.nonneg(x)


@case((2, 3), (5, 3), (3,))
def borders(x, first, second, third):
    parts = px.conv_nofft(first, x), px.conv(second, x, axes=(1, 0), mode="reflect")
    return 0.1 * px.sum_squares(px.vstack([*parts, px.conv(third, x, axes=1, mode="valid")]) - 1)


@case((16, 15), (3, 2, 2), shape=(3, 4, 2))
def large_and_coloured_kernels(x, large, coloured):
    wide = px.conv(large, px.transpose(x, (0, 2, 1)), axes=(0, 2), mode="constant")
    return 0.1 * px.sum_squares(wide - 1) + px.sum_squares(px.conv(coloured, x, 2))


@case(SHAPE, (), (6,))
def poisson(x, counts, background, gain):
    return px.poisson_norm(px.conv([[0.2, 0.8]], gain * x) + background, 3 * counts) + px.nonneg(x)


@case((), SHAPE, ())
def bounds(x, lower, upper, steepest):
    return px.box(x, lower - 0.9, upper - 0.3) + px.box(px.grad(x, 1), -steepest / 2, np.inf)


@case((6,), (), (), SHAPE, (4, 1), ())
def parameters(x, delta, alpha, beta, b, c, gamma):
    terms = {"alpha": alpha, "beta": beta, "b": b, "c": c, "gamma": gamma}
    return px.huber(x, delta[0], **terms)


@case(SHAPE, SHAPE)
def masks(x, mask, weight):
    return px.weighted_norm1(mask * x - 0.2, weight / 2) + px.weighted_sum_squares(x[::-1], weight)


@case((3, 4), (4, 2, 6), (3, 3))
def matrices(x, dense, each, colours):
    mixed = px.mul_color(x.reshape(-1, 3), colours)
    parts = dense @ x, px.pxwise_matrixmult(each, x), mixed, sparse.eye(3, 4, 1) @ x
    return 0.3 * px.huber(px.vstack(parts), 0.5)


@case(np.array([[0.9, 0.13, 0.31], [-0.11, 1.07, 0.27], [0.01, 0.02, 1]]))
def motion(x, matrix):
    return px.sum_squares(px.warp(x, matrix, (3, 5)) - 1)


@case()
def sampling(x):
    picked = px.uneven_subsample(px.pad(x, 1, "wrap"), [[0, 3, 3, 9], [1, 2, 2, 0]])
    parts = picked, px.resize(x, (3, 4)), px.subsample(x, 2), px.broadcast_to(x.sum(0), (2, 6))
    return 0.1 * px.norm1(px.vstack(parts) - 0.1)


@case((3, 7))
def tomography(x, sinogram):
    scan = co.Scan.fan(SHAPE, [0.2, 1.3, 2.9], 7, 20, 5)
    return px.sum_squares(px.project(x, scan) - sinogram) + 0.1 * px.tv(x)


@case()
def operator_of_your_own(x):
    def running(step):
        return lambda source, target: np.copyto(target, source[::step].cumsum(0)[::step])

    return 0.2 * px.norm1(px.LinOpFactory(SHAPE, SHAPE, running(1), running(-1))(x))


@case(())
def in_a_ball(x, radius):
    return px.ball(x + 0.1, radius)


@case()
def on_a_simplex(x):
    return px.simplex(x, 1) + 0.1 * px.sum_entries(x) + px.zero_prox(x, gamma=0.1)


@case((), shape=(2, 3, 4))
def small_matrices(x, weight):
    return weight * px.nuclear_norm(x)


@case((), shape=(5, 4))
def one_large_matrix(x, weight):
    return weight * px.nuclear_norm(x)


@case([2, 4, 4], (4, 1), [2, 4, 4], shape=(4, 4), is_complex=True)
def coils(x, maps, mask, kspace):
    seen = mask * px.fft(maps * px.broadcast_to(x, maps.shape), (1, 2), centered=True)
    return px.sum_squares(seen - kspace) + 0.3 * px.tv(x)


@case((), [2, 2], [4], shape=(4, 4), is_complex=True)
def wavelets(x, weight, kernel, divisor):
    blurred = px.conv(kernel, x) / divisor
    return weight * px.norm1(px.wavelet(x, "db2", 1)) + 0.2 * px.sum_squares(blurred - 1j)


@case((), (4, 1), shape=(4, 3), is_complex=True)
def complex_matrix(x, weight, shift):
    return weight * px.nuclear_norm(x, b=shift)
