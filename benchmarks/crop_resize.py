"""RandomResizedCrop of a list of photographs, with new images, boxes and flips at every call."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
from skimage import data
from torch import Tensor
from torch.nn.functional import interpolate

import cupyops.torch as ct
from benchmarks.case import Case, Contender, import_peer
from benchmarks.report import OURS
from benchmarks.resize import TORCH_ERROR

SIZE = 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DRAWS = 40

# The images, and for each a box and a flip, all in Python lists.
Draw = tuple[list[Tensor], list[list[int]], list[bool]]


def cases() -> Iterator[Case]:
    for count in (256, 8, 4096):
        yield _case(count, backward=False)
    yield _case(256, backward=True)


def _case(count: int, backward: bool) -> Case:
    random, photograph = np.random.default_rng(0), torch.from_numpy(data.astronaut()).cuda()
    sides = random.integers(300, 701, (count + DRAWS, 2)).tolist()
    pool = [ct.resize(photograph.permute(2, 0, 1), each).contiguous() for each in sides]
    if backward:
        pool = [(image / 255).requires_grad_() for image in pool]
    draws = [_draw(random, pool[i : i + count]) for i in range(DRAWS)]
    upstream = torch.rand(count, 3, SIZE, SIZE, device="cuda") if backward else None

    def contender(function: Callable[..., Tensor]) -> Contender:
        each = cycle(draws)

        def call() -> Sequence[Tensor]:
            images, boxes, flips = next(each)
            result = function(images, boxes, flips)
            return torch.autograd.grad(result, images, upstream) if backward else [result]

        return call

    contenders = {OURS: contender(_ours)}
    if torchvision := import_peer("torchvision.transforms.v2.functional"):
        contenders["a torchvision loop"] = contender(lambda *draw: _loop(torchvision, *draw))
    job = "float32, forward and backward" if backward else "uint8"
    return Case(
        f"crop_resize, {count} photographs, {job}",
        contenders,
        contender(_in_float64),
        TORCH_ERROR if backward else 1e-2,  # Bytes are rounded, and not all at the same steps.
        count * 3 * SIZE**2 * 4,
        0,
        queued=False,
    )


def _draw(random: np.random.Generator, images: list[Tensor]) -> Draw:
    """Boxes have 8% to all of the area, and sides in a ratio of up to 4 to 3."""
    sides = np.array([image.shape[1:] for image in images])
    area = sides.prod(1) * random.uniform(0.08, 1, len(sides))
    ratio = (4 / 3) ** random.uniform(-1, 1, len(sides))
    lengths = np.minimum(np.sqrt([area / ratio, area * ratio]).T.astype(int), sides)
    boxes = np.hstack([random.integers(0, sides - lengths + 1), lengths])
    return images, boxes.tolist(), (random.random(len(sides)) < 0.5).tolist()


def _ours(images: list[Tensor], boxes: list[list[int]], flips: list[bool]) -> Tensor:
    return ct.crop_resize(images, SIZE, boxes=boxes, flip=flips, mean=MEAN, std=STD)


def _loop(steps: Any, images: list[Tensor], boxes: list[list[int]], flips: list[bool]) -> Tensor:
    crops = []
    for image, box, flip in zip(images, boxes, flips, strict=True):
        crop = steps.resized_crop(image, *box, [SIZE, SIZE], antialias=True)
        crops.append(steps.horizontal_flip(crop) if flip else crop)
    batch = steps.to_dtype(torch.stack(crops), torch.float32, scale=True)
    return steps.normalize(batch, MEAN, STD)  # type: ignore[no-any-return]


def _in_float64(images: list[Tensor], boxes: list[list[int]], flips: list[bool]) -> Tensor:
    crops = []
    for image, (top, left, height, width), flip in zip(images, boxes, flips, strict=True):
        crop = image[None, :, top : top + height, left : left + width].double()
        crop = interpolate(crop, SIZE, mode="bilinear", antialias=True)
        crops.append((crop.flip(-1) if flip else crop) / (1 if image.requires_grad else 255))
    mean, std = torch.tensor([MEAN, STD], device="cuda")[..., None, None]
    return torch.cat(crops).sub(mean).div(std)
