"""CT projection, its transpose and filtered backprojection: their descriptions, and their functions
in the array API."""

from collections.abc import Sequence
from functools import partial

from cupyops.ops.projection import cpu, cuda
from cupyops.ops.projection.call import Options, check, writes_sinogram
from cupyops.ops.projection.scan import Scan, text_of
from cupyops.runtime.aliases import AnyOptions, Array, ArrayLike
from cupyops.runtime.dispatch import call
from cupyops.runtime.functions import implements
from cupyops.runtime.operator import Batch, Operator, Pass, Wrt
from cupyops.runtime.spec import Spec


def _forward(function: str, inputs: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    checked = check(function, inputs[0], options)
    return Pass(
        (checked.result,),
        lambda: tuple(cuda.scratch(checked).values()),
        partial(cpu.forward, checked),
        partial(cuda.forward, checked),
        doubts=() if options.is_transposed or options.part else checked.matrix.doubts,
        batches=[Batch(inputs[0], checked.batch_axes)],
    )


def _transpose(shape: tuple[int, ...], options: Options) -> Options:
    return options._replace(is_transposed=not options.is_transposed)


def _block(function: str, options: Options, source: range, target: range) -> Options:
    views, slab = (target, source) if writes_sinogram(function, options) else (source, target)
    return options._replace(part=(views.start, views.stop, slab.start, slab.stop))


def _tidied(options: AnyOptions) -> AnyOptions:
    return options._replace(scan=text_of(options.scan))


def _describe(function: str, source: str) -> Operator:
    return Operator(
        function,
        (source,),
        Options,
        partial(_forward, function),
        region=None,
        transpose=_transpose,
        block=partial(_block, function),
        tidy=_tidied,
    )


PROJECT = _describe("project", "x")
BACKPROJECT = _describe("backproject", "y")
FBP = _describe("fbp", "y")


@implements(PROJECT)
def project(x: ArrayLike, scan: Scan) -> Array:
    """The line integrals of an image or a volume along the rays of a scan, by Joseph's method.

    A ray takes a linear sample in each plane of voxels across the axis that it runs along most,
    with 0 outside. Their sum is multiplied by the ray's length from one plane to the next.

    Parameters
    ----------
    x
        Of shape (..., H, W) for a parallel or fan scan, and otherwise (..., D, H, W). The leading
        axes are a batch, so a parallel scan of a volume takes its slices.
    scan
        A `Scan`.

    Returns
    -------
    array
        The sinogram, of shape (..., views, columns) or (..., views, rows, columns). It has x's
        type, or is float32 if x holds integers.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> scan = co.Scan.parallel((2, 2), [0, np.pi / 2], 2)
    >>> co.project(np.array([[1.0, 2], [3, 4]]), scan).round(6)
    array([[4., 6.],
           [3., 7.]])
    """
    return call(PROJECT, (x,), Options(text_of(scan)))


@implements(BACKPROJECT)
def backproject(y: ArrayLike, scan: Scan) -> Array:
    """The exact transpose of `project`. It is no inverse; for that, see `fbp`.

    Parameters
    ----------
    y
        A sinogram, of shape (..., views, columns) or (..., views, rows, columns).
    scan
        A `Scan`.

    Returns
    -------
    array
        Of shape (..., H, W) or (..., D, H, W). It has y's type, or is float32 if y holds integers.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> co.backproject(np.array([[1.0, 2]]), co.Scan.parallel((2, 2), [0], 2))
    array([[1., 2.],
           [1., 2.]])
    """
    return call(BACKPROJECT, (y,), Options(text_of(scan)))


@implements(FBP)
def fbp(y: ArrayLike, scan: Scan, *, filter: str = "ramp") -> Array:
    """Filtered backprojection, which for a cone is FDK. The result is in the image's own units.

    A fan or cone scan of less than a turn takes Parker's weights. It is linear, and its gradient is
    its exact transpose.

    Parameters
    ----------
    y
        A sinogram, as for `backproject`.
    scan
        A parallel, fan or cone `Scan`. Its angles may be uneven, and in any order.
    filter
        "ramp", or one of scikit-image's windows on it: "shepp-logan", "cosine", "hamming", "hann".

    Returns
    -------
    array
        As for `backproject`.

    Examples
    --------
    >>> import numpy as np, cupyops as co
    >>> scan = co.Scan.parallel((32, 32), np.arange(90) * np.pi / 90, 48)
    >>> image = co.fbp(co.project(np.full((32, 32), 5.0), scan), scan)
    >>> round(float(image[8:24, 8:24].mean()), 1)
    5.0
    """
    return call(FBP, (y,), Options(text_of(scan), filter))
