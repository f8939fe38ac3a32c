"""The bilateral grid against `grid_sample`, the masked loss, and a splatting step with both."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

import cupyops.torch as ct
from benchmarks import ssim
from benchmarks.case import Case, import_peer, step
from benchmarks.report import OURS

GRID = (1, 12, 8, 16, 16)
FRAME = (1080, 1920)
LARGE_FRAME = (2160, 3840)
VIEW = (840, 1297)

Score = Callable[..., Tensor]


def cases() -> Iterator[Case]:
    torch.manual_seed(0)
    for smooth in (True, False):
        for wrt in ((), (0, 1)):
            yield _grid_case(smooth, wrt, "NCHW")
    for wrt in ((), (0, 1)):
        yield _grid_case(True, wrt, "NHWC")
    yield _loss_case("NCHW")
    yield _loss_case("NHWC")
    yield _step_case()


def image(sides: tuple[int, int], smooth: bool) -> Tensor:
    """An NCHW image whose guide keeps clear of the grid's levels, where its slope jumps."""
    coarse = torch.rand(1, 3, *((9, 16) if smooth else sides), device="cuda")
    x = functional.interpolate(coarse, sides, mode="bilinear")
    level = guide_of(x) * (GRID[2] - 1)
    return torch.where(((level - level.round()).abs() < 1e-4)[:, None], x + 1e-4, x)


def grid() -> Tensor:
    identity = torch.eye(3, 4, device="cuda").reshape(12, 1, 1, 1)
    return identity + 0.1 * torch.randn(GRID, device="cuda")


def guide_of(x: Tensor) -> Tensor:
    return 0.299 * x[:, 0] + 0.587 * x[:, 1] + 0.114 * x[:, 2]


def sampled(x: Tensor, nodes: Tensor) -> Tensor:
    """The grid in plain torch. The pixels' coordinates are made once, and not timed."""
    places = torch.cat([_coordinates(x.shape[2:], x.dtype), 2 * guide_of(x)[..., None] - 1], -1)
    maps = functional.grid_sample(nodes, places[:, None], padding_mode="border", align_corners=True)
    maps = maps.view(1, 3, 4, *x.shape[2:])
    return (maps[:, :, :3] * x[:, None]).sum(2) + maps[:, :, 3]


@cache
def _coordinates(sides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    down, across = ((2 * torch.arange(n, dtype=dtype, device="cuda") + 1) / n - 1 for n in sides)
    return torch.stack(torch.broadcast_tensors(across, down[:, None]), -1)[None]


def plain_loss(score: Score, mask: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The masked loss on NCHW images, written so that it does not wait for the GPU."""
    x, y = x * mask[:, None], y * mask[:, None]
    return torch.lerp((x - y).abs().sum() / (3 * mask.sum()), 1 - score(x, y), 0.2)


def our_loss(mask: Tensor, layout: str, padding: str, x: Tensor, y: Tensor) -> Tensor:
    terms: tuple[Tensor, ...] = ct.l1_ssim_loss(
        x, y, mask=mask, masking="zero", terms=True, padding=padding, layout=layout
    )
    return terms[0]


def _laid_out(x: Tensor, layout: str) -> Tensor:
    return x if layout == "NCHW" else x.permute(0, 2, 3, 1).contiguous()


def _planar(x: Tensor, layout: str) -> Tensor:
    return x if layout == "NCHW" else x.permute(0, 3, 1, 2)


def _grid_case(smooth: bool, wrt: tuple[int, ...], layout: str) -> Case:
    x, nodes = _laid_out(image(FRAME, smooth), layout), grid()
    upstream = torch.rand_like(x)

    def plain(x: Tensor, nodes: Tensor) -> Tensor:
        result = sampled(_planar(x, layout), nodes)
        return result if layout == "NCHW" else result.permute(0, 2, 3, 1)

    kind, job = "smooth" if smooth else "noise", "train" if wrt else "value"
    contenders: dict[str, Score] = {
        OURS: partial(ct.bilateral_grid, layout=layout),
        "grid_sample": plain,
    }
    return Case(
        name=f"grid, 1080p {layout}, {kind}, {job}",
        contenders={name: step(f, (x, nodes), wrt, upstream) for name, f in contenders.items()},
        reference=lambda: step(plain, (x.double(), nodes.double()), wrt, upstream.double())(),
        tolerance=1e-5,
        image_bytes=x.nbytes,
        least_bytes=x.nbytes * (5 if wrt else 2),
    )


def _loss_case(layout: str) -> Case:
    x, y = (_laid_out(each, layout) for each in ssim.images((1, 3, *LARGE_FRAME)))
    mask = torch.rand(1, *LARGE_FRAME, device="cuda") > 0.2

    def plain(x: Tensor, y: Tensor) -> Tensor:
        return plain_loss(ssim.plain, mask, _planar(x, layout), _planar(y, layout))

    losses = {
        OURS: partial(our_loss, mask, layout, "same"),
        "with neither": partial(ct.l1_ssim_loss, layout=layout),
    }
    return Case(
        name=f"loss, 4K {layout}, zeroing mask and terms, train",
        contenders={name: step(loss, (x, y), (0,)) for name, loss in losses.items()},
        reference=lambda: step(plain, (x.double(), y.double()), (0,))(),
        tolerance=1e-5,
        image_bytes=x.nbytes,
        least_bytes=3 * x.nbytes + mask.nbytes,
        checks_peers=False,
    )


def _step_case() -> Case:
    """All of a gsplat step that follows the render."""
    render, nodes = _laid_out(image(VIEW, True), "NHWC"), grid()
    mask = torch.rand(1, *VIEW, device="cuda") > 0.2
    # Clear of ties, at which rounding would decide the L1 term's sign.
    errors = 0.05 * torch.randn_like(render)
    photo = ct.bilateral_grid(render, nodes, layout="NHWC") + errors + 1e-3 * errors.sign()

    def ours(render: Tensor, nodes: Tensor) -> Tensor:
        colours = ct.bilateral_grid(render, nodes, layout="NHWC")
        return our_loss(mask, "NHWC", "valid", colours, photo)

    def plain(score: Score, render: Tensor, nodes: Tensor) -> Tensor:
        colours = sampled(_planar(render, "NHWC"), nodes)
        return plain_loss(partial(score, padding="valid"), mask, colours, _planar(photo, "NHWC"))

    steps: dict[str, Score] = {OURS: ours}
    if fused := import_peer("fused_ssim"):
        steps["torch, fused-ssim"] = partial(plain, fused.fused_ssim)
    exact = render.double(), nodes.double()
    return Case(
        name="step, 1297×840 NHWC: grid, masked loss, backward",
        contenders={name: step(each, (render, nodes), (0, 1)) for name, each in steps.items()},
        reference=lambda: step(partial(plain, ssim.plain), exact, (0, 1))(),
        tolerance=1e-4,
        image_bytes=render.nbytes,
        least_bytes=3 * render.nbytes + mask.nbytes,
    )
