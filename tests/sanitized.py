"""Small calls that reach every kernel, for compute-sanitizer to watch. Run it as a module."""

import dask
import dask.array as da
import numpy as np
from scipy import sparse

import cupyops as co
import cupyops.dask
from cupyops import proximal as px
from cupyops.proximal.solver_layer import SolverLayer
from cupyops.runtime import arrays as interchange
from tests.images import noise, noise_pair
from tests.ops.projection.scans import random_scan


def train(put, function, *arrays, **options):
    inputs = list(map(put, arrays))
    wrt = tuple(i for i, array in enumerate(arrays) if array.dtype.kind == "f")
    result, pullback = co.vjp(function, *inputs, wrt=wrt, **options)
    pullback(put(np.ones(result.shape, result.dtype)))


def operators(put):
    images, volumes = noise_pair((2, 3, 45, 101)), noise_pair((1, 1, 13, 21, 35))
    colours = noise((37, 70, 3)), noise((37, 70, 3), "uint8")
    sigmas = np.float32(1.2), np.float32(0.3)
    co.ssim(*map(put, images))
    train(put, co.ssim, *images, reduction="none", padding="reflect")
    train(put, co.ssim, *volumes, window=5, padding="valid")
    train(put, co.ssim, *images, window=(41, 3))
    train(put, co.l1_ssim_loss, *colours, mask=put(noise((37, 70, 1)) > 0.5), layout="HWC")
    train(put, co.ms_ssim, *images, weights=(0.4, 0.6), window=5)
    train(put, co.resize, images[0], size=(20, 150), mode="bicubic")
    train(put, co.resize, volumes[0].astype("float16"), size=(5, 30, 9))
    train(put, co.resize, noise((3, 19, 6, 7)), size=(9, 4))
    train(put, co.resize, noise((70, 40, 90)), size=(90, 20), layout="NHW")  # with tables
    train(put, co.resize, noise((2, 5000)), size=3, layout="NW")  # with totals
    train(put, co.resize, volumes[0], size=(5, 6, 9), antialias=False)
    co.resize(put(colours[1]), (50, 31), mode="nearest", layout="HWC")
    co.ssim(*[put(a).swapaxes(0, 1) for a in noise_pair((2, 3, 15, 17))], layout="NTHW")
    co.resize(put(colours[1]), (11, 31), layout="HWC")
    photographs = [put(colours[1]), put(noise((300, 210, 3), "uint8"))]
    boxes = [(1, 2, 30, 60), (0, 0, 300, 200)]
    for mode in ("bicubic", "nearest"):
        co.crop_resize(photographs, (9, 40), boxes=boxes, mode=mode, mean=0.5, layout="HWC")
    train(
        put, co.crop_resize, images[0], size=40, resized=35, boxes=put(np.array(boxes)), flip=True
    )
    strips = [put(noise((1, 2 + i % 3, 9))) for i in range(60)]  # whose table is copied
    result, pullback = co.vjp(co.crop_resize, strips, size=(3, 5))
    pullback(result)
    train(put, co.joint_bilateral, *volumes, *sigmas, radius=2)
    result, pullback = co.vjp(co.joint_bilateral, *map(put, volumes), 1, 0.3, wrt=(0, 1, 2, 3))
    pullback(result)  # in two halves, since the sigmas are on the host
    train(put, co.bilateral, colours[0], *sigmas, radius=3, layout="HWC")
    holes = put(noise((37, 70)) > 0.3)
    train(put, co.bilateral, colours[0], *sigmas, radius=2, mask=holes, layout="HWC")
    options = {"mask": holes, "layout": "HWC"}
    co.value_and_grad(co.l1_ssim_loss, *map(put, colours), masking="zero", terms=True, **options)
    train(put, co.ssim, *colours, luma=True, window=(1, 5), **options)
    train(put, co.psnr, *colours, luma=True, **options)
    train(put, co.bilateral_grid, colours[0], noise((12, 11, 2, 2)), layout="HWC")
    train(put, co.bilateral_grid, images[0], noise((1, 8, 3, 50, 4)), guide=put(images[1][:, 0]))
    frame, grid = put(noise((1, 601, 599))), put(noise((2, 3, 3, 2)))
    result, pullback = co.vjp(co.bilateral_grid, frame, grid, guide=frame[0])
    pullback(result)  # in runs, which only so many pixels get
    train(put, co.mode_seeking_loss, *images, *noise_pair((2, 9)))


def projections(put):
    for kind in ("fan", "cone", "tilted"):
        scan, volume, sinogram = random_scan(kind, 2)
        batch = (17,) if kind == "fan" else ()
        train(put, co.project, noise((*batch, *volume)), scan=scan)
        if kind != "tilted":
            train(put, co.fbp, noise((*batch, *sinogram)), scan=scan)


def graphs(put):
    x, colour = px.Variable((220, 233)), px.Variable((211, 220, 3))
    blurred = px.subsample(px.conv_nofft(noise((5, 5)), x), 2)
    warped = px.warp(px.Variable((20, 23)), [[1, 0.1, 0.5], [0, 1, 0], [0, 0, 1]])
    filtered = px.conv(noise((16, 16)), px.Variable((20, 23, 2)))
    for expression in (px.vstack([blurred, 10 * x]), px.grad(colour, 2), warped, filtered):
        graph = px.CompGraph(expression)
        graph.adjoint(graph.forward(put(noise(graph.input_size))))
        rows = put(noise((3, graph.input_size)))
        for program in (graph._forward, graph._adjoint):  # as `linear_operator` runs a batch
            (rows,) = program(interchange.device_of(rows), rows.dtype.name, [rows], batch=3)
    px.group_norm1(px.Variable((7, 300)), [1]).prox(2.0, put(noise((7, 300))))


def solvers(put):
    b = put(noise((70, 131)))
    x = px.Variable(b.shape)
    blurred, coarse = px.conv_nofft(np.ones((3, 3)) / 9, x), px.subsample(x, 2)
    for terms in (
        px.sum_squares(x - b) + px.tgv(x, 0.1, 0.2),
        px.sum_squares(blurred - b) + 0.1 * px.tv(x) + px.nonneg(x),
        px.sum_squares(coarse - put(noise(coarse.shape))) + 0.1 * px.tv(x),
    ):
        px.Problem(terms).solve(max_iters=14, conv_check=11, eps_rel=0)
    volume = px.Variable((50, 47, 53))  # large enough that its tiles stream
    terms = px.sum_squares(volume - put(noise(volume.shape))) + 0.1 * px.tv(volume)
    px.Problem(terms).solve(max_iters=9, conv_check=8, eps_rel=0)
    y = px.Variable((18, 21))
    for seen in (y, px.conv(np.ones((3, 3)) / 9, y)):  # by cosines, and by conjugate gradients
        terms = px.sum_squares(seen - put(noise(y.shape))) + 0.1 * px.tv(y)
        px.Problem(terms).solve("admm", max_iters=2, eps_rel=0)


def language(put):
    x, image = px.Variable((40, 45)), put(noise((40, 45)))
    matrices = noise((50, 40)) @ x, sparse.random(50, 40, 0.1, random_state=0) @ x
    padded = [px.pad(x[::-1, 1:], 3, mode) for mode in ("edge", "wrap", "reflect")]
    graph = px.CompGraph(px.vstack([*matrices, *padded, x.sum()]))
    graph.adjoint(graph.forward(image))
    pixels = px.nuclear_norm(x.reshape(-1, 3, 3))
    for fn in (
        px.simplex(x, 1),
        px.simplex(x.reshape(-1, 3), 1),
        px.patch_NLM(x, 0.6, 6, 3, 5),
        pixels,
    ):
        fn.prox(1.0, image.ravel())
    pixels.eval(image.ravel())
    blurred = px.conv(noise((3, 3)), x, mode="constant")
    for solver, terms in {
        "cg": px.sum_squares(blurred - image),
        "fista": px.sum_squares(blurred - image) + px.ball(x, 1),
        "mlem": px.poisson_norm(blurred, image) + px.nonneg(x),
    }.items():
        px.Problem(terms).solve(solver, max_iters=3, eps_rel=0)


def transforms(put):
    for shape, axes in (((3, 600), 1), ((40, 136), None), ((12, 20, 36), None)):
        graph = px.CompGraph(px.wavelet(px.Variable(shape, complex=True), "db4", 2, axes))
        graph.adjoint(graph.forward(put(noise(shape))))
    x, maps = px.Variable((20, 21), complex=True), put(noise((4, 20, 21)) * 1j)
    coils = px.fft(maps * px.broadcast_to(x, maps.shape), (1, 2), centered=True)
    px.Problem(px.sum_squares(coils - maps) + px.tv(x)).solve(max_iters=3, eps_rel=0)


def gradients(put):
    x, b, kernel = (
        px.Variable((70, 96)),
        px.Constant(put(noise((70, 96)))),
        px.Constant(noise((2, 3))),
    )
    for prior in (px.tv(x), px.nuclear_norm(px.conv_nofft(kernel, x).reshape(-1, 2, 3))):
        problem = px.Problem(px.sum_squares(x - b) + prior)
        problem.solve(max_iters=3, eps_rel=0)
        problem.pullback(b.value, [b, kernel] if isinstance(prior, px.nuclear_norm) else [b])


def layers(put):
    """A batch with a shared weight, as an adapter runs it. Its memory pool would hide faults."""
    x, b, weight = px.Variable((20, 33)), px.Constant(np.zeros((20, 33))), px.Constant(1.0)
    problem = px.Problem(px.sum_squares(x - b) + weight * px.tv(x))
    layer = SolverLayer(problem, [b, weight], {"max_iters": 3, "eps_rel": 0})
    rows = [put(noise((3, x.size))), put(noise((1, 1)))]
    types = zip(layer.widths, ("float32", "float32", "uint8"), strict=True)
    unknowns, *saved = outputs = [put(np.zeros((3, width), dtype)) for width, dtype in types]
    runner = layer.runner(interchange.device_of(unknowns), 0, "float32", 3, rows)
    runner.forward(rows, outputs)
    runner.backward([*rows, *saved, unknowns], [0, 1], [put(noise((3, n))) for n in (x.size, 1)])


def chunks(put):
    """Two rounds, so that halos are exchanged."""
    x, b = px.Variable((64, 48)), da.from_array(put(noise((64, 48))), (32, 48), asarray=False)
    problem = px.Problem(px.sum_squares(x - b) + 0.1 * px.tv(x))
    with dask.config.set(scheduler="synchronous"):
        cupyops.dask.solve(problem, device="cuda", max_iters=6, conv_check=3, eps_rel=0)
        x.value.compute()


PARTS = operators, projections, graphs, solvers, language, transforms, gradients, layers, chunks

if __name__ == "__main__":
    import cupy

    cupy.cuda.set_allocator(None)  # a pool would hide an overrun into the next array
    for part in PARTS:
        part(cupy.asarray)
    cupy.cuda.runtime.deviceSynchronize()
