"""Models that between them hold every operator, function and module, and what is known of each.

The files in tests/data/format*/ are `python -m tests.promises.models FOLDER` under that format's
release. They name the functions and the class in here, so leave those where they are.
"""

import io
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import csr_array

import cupyops as co
import cupyops.torch as ct
from cupyops import proximal as px

SHAPE = (6, 5, 3)


def reverse(source, target):
    target[...] = 2 * source[::-1]


def shrink(v, sigma):
    return v / (1 + sigma**2)


def fourth_power(z):
    return (z**4).sum()


def its_gradient(z):
    return 4 * z**3


class Tilted(px.huber):
    """A user's own function, with an attribute of its own."""

    def __init__(self, lin_op, tilt):
        super().__init__(lin_op, 0.3)
        self._weight_of_tilt = tilt

    def _prox(self, rho, v):
        return super()._prox(rho, v - self._weight_of_tilt / rho)

    def _eval(self, v):
        return super()._eval(v) + self._weight_of_tilt * v.sum()


def expressions(x, w, data, noise):
    shared = px.conv_nofft(noise(3, 2), x)
    indices = np.random.default_rng(1).integers(-1, 6, (3, 4, 2))
    return {
        "conv": px.conv(noise(3), x),
        "conv of channels": px.conv(noise(2, 3, 3), x, dims=2),
        "conv by Fourier": px.conv(noise(17, 4, 4), x),
        "conv of channels by Fourier": px.conv(noise(16, 15, 3), x, np.int64(2)),
        "conv_nofft": shared - 0.5 * shared,
        "grad": px.grad(x, 2) - w,
        "subsample": px.subsample(x, 2),
        "uneven_subsample": px.uneven_subsample(x, indices),
        "pxwise_matrixmult": px.pxwise_matrixmult(noise(5, 2, 3), x),
        "mul_color": px.mul_color(px.mul_color(x, "yuv"), noise(3, 3)),
        "weights": px.scale(3, px.mul_elemwise(noise(5, 1), x)) / 7,
        "warp": px.warp(x, [[0.9, 0.2, 0.3], [-0.1, 1.1, 0.4], [0.01, 0, 1]], (7, 4)),
        "resize": px.resize(x, (4, 7), "bicubic"),
        "transpose": px.reshape(px.transpose(x, (2, 0, 1)), (-1, 10)),
        "sum": px.sum([x, -x + data, 1 - shared, px.sum([x])]),
        "stacks": px.vstack([px.hstack([x, shared]), w, [1, 2]]),
        "LinOpFactory": px.vstack([px.LinOpFactory(SHAPE, SHAPE, reverse, reverse, 2)(x)]),
    }


def functions(x, data, noise):
    six = {"alpha": 2, "beta": -1.5, "b": noise(5, 3), "c": noise(3), "gamma": 0.1, "d": 4}
    weight, counts = noise(6, 5, 1).round(1), (9 * noise(*SHAPE)).round()
    return {
        "sum_squares": px.sum_squares(x - data, **six),
        "norm1": 3 * px.norm1(x, **six) + 1,
        "group_norm1": px.group_norm1(x, [0, -1], **six),
        "huber": px.huber(x, noise(3) + 0.1),
        "poisson_norm": px.poisson_norm(x, counts),
        "nonneg": px.nonneg(x),
        "masked_nonneg": px.masked_nonneg(x, weight > 0.3),
        "box": px.box(x, -np.inf, 0.5 + noise(3)),
        "sum_entries": -px.sum_entries(x),
        "zero_prox": px.zero_prox(x, **six),
        "weighted_sum_squares": px.weighted_sum_squares(x, weight),
        "weighted_norm1": px.weighted_norm1(x, weight),
        "weighted_group_norm1": px.weighted_group_norm1(x, -1, weight),
        "weighted_poisson_norm": px.weighted_poisson_norm(x, counts, weight),
        "weighted_nonneg": px.weighted_nonneg(x, weight),
        "tv": px.tv(x, 2),
        "denoiser": px.denoiser(x, shrink),
        "diff_fn": px.diff_fn(x, fourth_power, its_gradient),
        "the user's": Tilted(x, 0.25),
    }


def inverse_problems():
    """All share `x`, `w` and `data`. Graphs and functions have been used, and so hold caches."""
    random = np.random.default_rng(0)

    def noise(*shape):
        return random.random(shape)

    x, w, data = px.Variable(SHAPE), px.Variable((*SHAPE, 2)), px.Constant(noise(*SHAPE))
    x.value, w.value, x.label = noise(*x.shape), noise(*w.shape).astype("float32"), "the image"
    made = expressions(x, w, data, noise)
    models = {
        "x": x,
        "w": w,
        "data": data,
        "expressions": made,
        "graphs": {name: px.CompGraph(each) for name, each in made.items()},
        "functions": functions(x, data, noise),
        "objective": px.sum_squares(x - data) + px.tgv(x, 0.1, 0.2, 2) + px.box(x, 0.2, 0.8),
        "problems": {
            "tv": px.Problem(px.sum_squares(x - data) + 0.1 * px.tv(x, 2)),
            "tgv": px.Problem(
                [px.norm1(made["warp"] - 0.5), *px.tgv(x, 0.1, 0.2, 2)], solver="admm"
            ),
        },
    }
    assert all(each.cuda_code for each in (models["graphs"]["grad"], models["functions"]["huber"]))
    return models


def facts_of(models):
    """What can be computed from them, without a solve."""
    facts = {}
    for name, expression in models["expressions"].items():
        graph = models["graphs"][name]
        facts[f"{name}: value"] = expression.value
        facts[f"{name}: forward"] = graph.forward(np.cos(np.arange(graph.input_size)))
        facts[f"{name}: adjoint"] = graph.adjoint(np.cos(np.arange(graph.output_size)))
    for name, fn in models["functions"].items():
        point = fn.prox(1.5, np.cos(np.arange(fn.lin_op.size)))
        facts[f"{name}: prox"], facts[f"{name}: eval"] = point, fn.eval(point)
    return {name: np.ravel(value).tolist() for name, value in facts.items()}


def language():
    """What format 1 did not have yet. Each expression and function has a `value`."""
    random = np.random.default_rng(0)
    x, matrix = px.Variable((6, 5)), random.random((4, 6))
    x.value = random.random(x.shape)
    return {
        "indexing": px.broadcast_to(px.pad(x[1:, ::-2, None], 1, "reflect").sum(0), (2, 5, 3)),
        "matrices": (csr_array(matrix.round()) @ x).T @ px.Constant(matrix),
        "options": px.grad(px.conv([1, 2], x, axes=1, mode="valid"), spacing=2, periodic=True),
        "resize": px.resize(x, 7, axes=1),
        "ball": px.ball(x, 9, gamma=1),
        "simplex": px.simplex(0 * x + 0.2, 1, d=3),
        "nuclear_norm": px.nuclear_norm(x, (1, 0)),
        "patch_NLM": px.patch_NLM(x, 0.5, 7, 5, 3, c=1),
        "bounds": px.diff_fn(x, fourth_power, its_gradient, [(0, None)] * x.size),
        "absorb_offset": px.absorb_offset(px.norm1(x - 2, gamma=1)),
    }


def complex_data():
    """Each expression and function has a `value`."""
    random = np.random.default_rng(0)
    z, maps = px.Variable((4, 6), complex=True), random.random((2, 4, 6, 2)) @ [1, 1j]
    z.value = maps[0]
    coils = px.Constant(maps) * px.broadcast_to(z, maps.shape)
    return {
        "fft": px.ifft(px.fft(coils, (1, 2), centered=True), 0) / 2j,
        "parts": px.real(z) + px.imag(px.conj(px.conv(maps[1], z))),
        "wavelet": px.norm1(px.wavelet(z, "db2", 1), b=maps[1], c=1j),
    }


def scans():
    """A scan of each kind, with an expression that projects under it and has a `value`."""
    random, angles, options = np.random.default_rng(0), [0.1, 1, 2.5], {"offset": 0.5, "voxel": 0.8}
    made = [
        ((4, 5), co.Scan.parallel((4, 5), angles, 7, spacing=0.7, **options)),
        ((4, 5), co.Scan.fan((4, 5), angles, 7, 20, 10, **options)),
        ((3, 4, 5), co.Scan.cone((3, 4, 5), angles, (4, 7), 20, 10, spacing=(2, 1), **options)),
        (
            (3, 4, 5),
            co.Scan.from_vectors((3, 4, 5), random.random((2, 12)), (4, 7), beam="parallel"),
        ),
    ]
    return [(scan, px.project(random.random(shape), scan)) for shape, scan in made]


def modules():
    mask = torch.arange(24 * 24).reshape(24, 24) % 3 > 0
    return {
        "SSIM": ct.SSIM(window=7, padding="valid", mask=mask),
        "L1SSIMLoss": ct.L1SSIMLoss(ssim_weight=0.4),
        "MSSSIM": ct.MSSSIM(weights=(0.4, 0.6), window=5),
        "Resize": ct.Resize((5, 7), mode="lanczos"),
        "ModeSeekingLoss": ct.ModeSeekingLoss(0.01),
        "BilateralFilter2d": ct.BilateralFilter2d(0.7, 1.1, 0.3, radius=2),
        "BilateralFilter3d": ct.BilateralFilter3d(0.6, 0.7, 1.1, 0.3),
        "JointBilateralFilter2d": ct.JointBilateralFilter2d(0.7, 1.1, 0.3, False),
        "JointBilateralFilter3d": ct.JointBilateralFilter3d(0.6, 0.7, 1.1, 0.3, radius=1),
    }


def later_modules():
    """What format 1 did not have yet."""
    return {"CropResize": ct.CropResize((5, 7), resized=9, mode="bicubic", mean=0.5, std=(0.2,))}


def output_of(name, module):
    shape = (1, 1, 5, 6, 7) if "3d" in name else (1, 1, 24, 24)
    count = 4 if "Mode" in name else 2 if "SSIM" in name or "Joint" in name else 1
    images = np.random.default_rng(0).random((count, *shape))
    images[1:] = (images[1:] + images[0]) / 2
    return module(*map(torch.from_numpy, images)).detach().ravel()[:20].tolist()


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def write(folder):
    folder.mkdir(exist_ok=True)
    models, layers = inverse_problems(), modules()
    facts = facts_of(models) | {name: output_of(name, each) for name, each in layers.items()}
    np.savez_compressed(folder / "facts.npz", **facts)
    (folder / "inverse_problems.pickle").write_bytes(pickle.dumps(models))
    (folder / "language.pickle").write_bytes(pickle.dumps(language()))
    (folder / "complex.pickle").write_bytes(pickle.dumps(complex_data()))
    (folder / "scans.pickle").write_bytes(pickle.dumps(scans()))
    (folder / "modules.pt").write_bytes(saved(layers))
    (folder / "later_modules.pt").write_bytes(saved(later_modules()))
    (folder / "state_dicts.pt").write_bytes(saved({k: v.state_dict() for k, v in layers.items()}))


if __name__ == "__main__":
    from tests.promises import models  # under the name that the pickles must have

    models.write(Path(sys.argv[1]))
