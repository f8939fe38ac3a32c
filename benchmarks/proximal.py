"""Operator graphs against jax.jit, and single operators and steps against the limit of memory."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np
import torch

from benchmarks import graphs
from benchmarks.case import Case, Contender, fastest, import_peer
from benchmarks.report import JAX, OURS
from cupyops import proximal as px
from cupyops.torch import linear_operator

SIDE = 4096


def cases() -> Iterator[Case]:
    peer = import_peer("benchmarks.graphs_in_jax")
    image, random = px.Variable((SIDE, SIDE)), np.random.default_rng(0)
    expressions = {
        "graph P": graphs.graph_p(),
        "graph T": graphs.graph_t(),
        "4096², grad": px.grad(image),
        "2048²×3, grad": px.grad(px.Variable((2048, 2048, 3)), 2),
        "256³, grad": px.grad(px.Variable((256, 256, 256))),
        "4096², 9×9 conv": px.conv(graphs.BLUR, image),
        "4096², 31×31 conv": px.conv(random.random((31, 31)), image),
        "1024², 31×31 conv_nofft": px.conv_nofft(
            random.random((31, 31)), px.Variable((1024, 1024))
        ),
    }
    for name, expression in expressions.items():
        graph = px.CompGraph(expression)
        sizes = graph.input_size, graph.output_size
        for direction, size in zip(("forward", "adjoint"), sizes, strict=True):
            title, vector = f"{name}, {direction}", random.random(size, "float32")
            case = _case(title, getattr(graph, direction), vector, sum(sizes))
            if peer and title in peer.FORMS:
                case.contenders[JAX] = _fastest(peer.jax, peer.FORMS[title], vector)
            yield case
    for name, function in {
        "4096², norm1 step": px.norm1(image),
        "4096²×2, group_norm1 step": px.group_norm1(px.grad(image), [2]),
    }.items():
        v = random.standard_normal(function.lin_op.shape, "float32")
        yield _case(name, partial(function.prox, 2.0), v, 2 * v.size)
    yield _layer()


def _layer() -> Case:
    """A 5×5 blur and a halving of a batch, against torch's own layers."""
    kernel = np.random.default_rng(0).random((5, 5), "float32")
    layer = linear_operator(px.subsample(px.conv_nofft(kernel, px.Variable((128, 128))), 2))
    x, weight = torch.rand(256, 128, 128, device="cuda"), torch.tensor(kernel).flip(0, 1).cuda()

    def in_torch(x: torch.Tensor) -> list[torch.Tensor]:
        padded = torch.nn.functional.pad(x[:, None], (2,) * 4, "replicate")
        return [torch.nn.functional.conv2d(padded, weight[None, None].to(x.dtype), stride=2)[:, 0]]

    contenders: dict[str, Contender] = {OURS: lambda: [layer(x)], "torch": partial(in_torch, x)}
    name = "256×128², linear_operator of a 5×5 blur and a halving"
    return Case(
        name, contenders, partial(in_torch, x.double()), 1e-3, x.nbytes // 4, 5 * x.nbytes // 4
    )


def _case(name: str, apply: Callable[[Any], Any], vector: np.ndarray, elements: int) -> Case:
    on_gpu = cupy.asarray(vector)
    return Case(
        name=name,
        contenders={OURS: lambda: [apply(on_gpu)]},
        reference=lambda: [cupy.asarray(apply(vector.astype("float64")))],
        tolerance=1e-5,
        image_bytes=4 * (elements - vector.size),
        least_bytes=4 * elements,
    )


def _fastest(jax: Any, forms: list[Callable[[Any], Any]], vector: np.ndarray) -> Contender:
    def contender(compiled: Callable[[Any], Any]) -> Contender:
        return lambda: [compiled(on_gpu)]

    on_gpu = jax.device_put(vector)
    return fastest(map(contender, map(jax.jit, forms)))
