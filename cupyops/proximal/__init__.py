"""Inverse problems: linear operators, proximal functions and solvers, as fused kernels."""

from cupyops.proximal.compatibility import (
    Impl,
    absorb_offset,
    admm,
    cg_options,
    est_CompGraph_norm,
    hqs,
    ladmm,
    lsqr_options,
    pc,
)
from cupyops.proximal.expression import Constant, LinOp, Variable
from cupyops.proximal.functions.base import ProxFn
from cupyops.proximal.functions.builtin import (
    box,
    group_norm1,
    huber,
    masked_nonneg,
    nonneg,
    norm1,
    poisson_norm,
    sum_entries,
    sum_squares,
    weighted_group_norm1,
    weighted_nonneg,
    weighted_norm1,
    weighted_poisson_norm,
    weighted_sum_squares,
    zero_prox,
)
from cupyops.proximal.functions.coupled import ball, nuclear_norm, patch_NLM, simplex
from cupyops.proximal.functions.priors import denoiser, tgv, tv
from cupyops.proximal.functions.smooth import diff_fn
from cupyops.proximal.graph import CompGraph, dot_test
from cupyops.proximal.numpy_like import broadcast_to, pad
from cupyops.proximal.operators import (
    LinOpFactory,
    conv,
    conv_nofft,
    grad,
    hstack,
    mul_color,
    mul_elemwise,
    pxwise_matrixmult,
    reshape,
    resize,
    scale,
    subsample,
    sum,
    transpose,
    uneven_subsample,
    vstack,
    warp,
)
from cupyops.proximal.problem import Problem

__all__ = [
    "CompGraph",
    "Constant",
    "Impl",
    "LinOp",
    "LinOpFactory",
    "Problem",
    "ProxFn",
    "Variable",
    "absorb_offset",
    "admm",
    "ball",
    "box",
    "broadcast_to",
    "cg_options",
    "conv",
    "conv_nofft",
    "denoiser",
    "diff_fn",
    "dot_test",
    "est_CompGraph_norm",
    "grad",
    "group_norm1",
    "hqs",
    "hstack",
    "huber",
    "ladmm",
    "lsqr_options",
    "masked_nonneg",
    "mul_color",
    "mul_elemwise",
    "nonneg",
    "norm1",
    "nuclear_norm",
    "pad",
    "patch_NLM",
    "pc",
    "poisson_norm",
    "pxwise_matrixmult",
    "reshape",
    "resize",
    "scale",
    "simplex",
    "subsample",
    "sum",
    "sum_entries",
    "sum_squares",
    "tgv",
    "transpose",
    "tv",
    "uneven_subsample",
    "vstack",
    "warp",
    "weighted_group_norm1",
    "weighted_nonneg",
    "weighted_norm1",
    "weighted_poisson_norm",
    "weighted_sum_squares",
    "zero_prox",
]

# A pickle names a class by its module, which must be this public one so that the code can move.
for _each in map(globals().get, __all__):
    if isinstance(_each, type):
        _each.__module__ = __name__
