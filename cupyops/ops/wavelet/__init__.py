"""The orthogonal wavelet transform of `cupyops.proximal.wavelet`."""

from collections.abc import Sequence
from functools import partial

from cupyops.ops.wavelet import cpu, cuda
from cupyops.ops.wavelet.filters import Options
from cupyops.runtime.operator import Operator, Pass, Wrt
from cupyops.runtime.spec import Spec, dense


def _forward(inputs: Sequence[Spec], options: Options, wrt: Wrt) -> Pass:
    """Describe the transform of a dense array: any batch axes, the transformed ones, and
    channels."""
    (x,) = inputs
    return Pass(
        (dense(x.shape, x.dtype),),
        partial(cuda.scratch, x, options),
        partial(cpu.forward, options),
        partial(cuda.forward, x, options),
    )


def _transpose(shape: tuple[int, ...], options: Options) -> Options:
    return options._replace(is_inverse=not options.is_inverse)


WAVELET = Operator("wavelet transform", ("x",), Options, _forward, None, transpose=_transpose)
