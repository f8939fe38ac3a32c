"""The operator graphs that are timed, as expressions."""

import numpy as np

from cupyops import proximal as px

_RANDOM = np.random.default_rng(0)

SIDE = 2000
BLUR = _RANDOM.random((9, 9), "float32")

SHAPE_T = (320, 240, 2)
DOWN, ACROSS = _RANDOM.random((2, 5), "float32")
MATRICES = _RANDOM.random((*SHAPE_T, 2, 2), "float32")


def graph_p() -> px.LinOp:
    x = px.Variable([SIDE, SIDE])
    blurred = px.conv_nofft(BLUR, x) - _RANDOM.random(x.shape)
    return px.vstack([px.subsample(blurred * 5, [2, 4]), x * 10])


def graph_t() -> px.LinOp:
    x, w = px.Variable(SHAPE_T), px.Variable((*SHAPE_T, 2))
    small = px.subsample(px.conv_nofft(ACROSS[None], px.conv_nofft(DOWN, x)), (5, 5, 1))
    g = px.grad(w, 2)
    return px.vstack(
        [
            small - _RANDOM.random(small.shape),
            px.pxwise_matrixmult(MATRICES, px.grad(x, 2)) - w,
            g + px.transpose(g, (0, 1, 2, 4, 3)),
        ]
    )
