"""Crop, resize, flip and normalise in torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from cupyops.ops.crop_resize import CROP_RESIZE, arguments
from cupyops.runtime.aliases import ArrayLike, Picture
from cupyops.runtime.arrays import as_integers, device_of, is_picture, mixed_devices
from cupyops.torch._autograd import Binding
from cupyops.torch._module import OptionsModule

_crop_resize = Binding[Tensor](CROP_RESIZE)


def crop_resize(
    images: Tensor | Sequence[Tensor | Picture],
    size: int | Sequence[int],
    *,
    boxes: ArrayLike = None,
    resized: ArrayLike = None,
    flip: ArrayLike = None,
    mode: str = "bilinear",
    antialias: bool = True,
    first_pass: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    dtype: torch.dtype | None = None,
    layout: str | None = None,
    out_layout: str | None = None,
) -> Tensor:
    """`cupyops.crop_resize` on a batch, or on a list of tensors or PIL images, with gradients.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> images = [torch.rand(3, 40, 60, requires_grad=True), torch.rand(3, 50, 30)]
    >>> batch = cupyops.torch.crop_resize(images, 16, boxes=[(0, 0, 32, 32), (9, 5, 20, 20)])
    >>> batch.sum().backward()
    >>> batch.shape, images[0].grad.shape
    (torch.Size([2, 3, 16, 16]), torch.Size([3, 40, 60]))
    """
    if isinstance(images, Tensor) and images.is_nested:
        images = images.unbind()
    inputs, options = arguments.crop_resize(
        images,
        size,
        boxes=boxes,
        resized=resized,
        flip=flip,
        mode=mode,
        antialias=antialias,
        first_pass=first_pass,
        mean=mean,
        std=std,
        dtype=dtype,
        layout=layout,
        out_layout=out_layout,
    )
    count = options.images
    tensors = inputs[:count]
    if options.listed and is_picture(images[0]):
        tensors = [torch.from_numpy(array) for array in tensors]
    named = zip(options.given.split(), inputs[count:], strict=True)
    return _crop_resize([*tensors, *[_integers(*each, tensors[0]) for each in named]], options)


class CropResize(OptionsModule):
    """`crop_resize` as a module, called as ``module(images, boxes=None, flip=None)``. It takes that
    function's options.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> from PIL import Image
    >>> evaluation = cupyops.torch.CropResize(224, resized=256, mean=0.5, out_layout="NCHW")
    >>> evaluation([Image.new("RGB", (640, 480)), Image.new("RGB", (300, 500))]).shape
    torch.Size([2, 3, 224, 224])
    """

    def __init__(self, size: int | Sequence[int], **options: Any) -> None:
        super().__init__(crop_resize, {"size": size, **options})

    def forward(
        self,
        images: Tensor | Sequence[Tensor | Picture],
        boxes: ArrayLike = None,
        flip: ArrayLike = None,
    ) -> Tensor:
        of_call = {k: v for k, v in (("boxes", boxes), ("flip", flip)) if v is not None}
        return crop_resize(images, **{**self._options, **of_call})


def _integers(name: str, value: ArrayLike, image: Any) -> Tensor:
    """Return boxes, sizes or flips as one tensor, on the host or beside the images."""
    if isinstance(value, (list, tuple)) and value and all(isinstance(v, Tensor) for v in value):
        value = torch.stack(list(value))
    elif torch.compiler.is_compiling() and not isinstance(value, Tensor):
        value = torch.as_tensor(value, device="cpu")
    elif not isinstance(value, Tensor):
        array = as_integers(name, value)
        value = from_dlpack(array) if device_of(array) else torch.from_numpy(array)
    if isinstance(image, Tensor) and not value.is_cpu and value.device != image.device:
        raise mixed_devices(("images", name), (image.device, value.device))
    return value  # type: ignore[no-any-return]
