"""The bilateral filters in torch, with the names of the trainable bilateral filter's packages."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cupyops.ops import bilateral as description
from cupyops.ops.bilateral.call import Options
from cupyops.torch._autograd import Binding
from cupyops.torch._module import PublicModule

_joint_bilateral = Binding[Tensor](description.JOINT_BILATERAL)
_bilateral = Binding[Tensor](description.BILATERAL)

Sigma = float | Tensor
Radius = int | Sequence[int] | None


def joint_bilateral(
    x: Tensor,
    guide: Tensor,
    sigma_spatial: Sigma | Sequence[Sigma],
    sigma_range: Sigma,
    *,
    radius: Radius = None,
    mask: Tensor | None = None,
    layout: str | None = None,
) -> Tensor:
    """`cupyops.joint_bilateral` on tensors, with first derivatives for the images and the sigmas.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> x, guide = torch.rand(2, 1, 32, 32), torch.rand(2, 3, 32, 32)
    >>> sigmas = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> cupyops.torch.joint_bilateral(x, guide, sigmas, 0.3).sum().backward()
    >>> sigmas.grad.shape
    torch.Size([2])
    """
    options: Any = radius, layout
    return _joint_bilateral((x, guide, sigma_spatial, sigma_range), Options(*options), mask)


def bilateral(
    x: Tensor,
    sigma_spatial: Sigma | Sequence[Sigma],
    sigma_range: Sigma,
    *,
    radius: Radius = None,
    mask: Tensor | None = None,
    layout: str | None = None,
) -> Tensor:
    """`cupyops.bilateral` on a tensor, with first derivatives for it and the sigmas.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> cupyops.torch.bilateral(torch.rand(2, 3, 32, 32), 1.5, 0.1).shape
    torch.Size([2, 3, 32, 32])
    """
    options: Any = radius, layout
    return _bilateral((x, sigma_spatial, sigma_range), Options(*options), mask)


class JointBilateralFilterFunction3dGPU:
    """`joint_bilateral` on NCDHW tensors, called through `apply`.

    x, y and z are axes 2, 3 and 4. It runs where the images live.
    """

    @staticmethod
    def apply(
        x: Tensor, guide: Tensor, sigma_x: Sigma, sigma_y: Sigma, sigma_z: Sigma, color_sigma: Sigma
    ) -> Tensor:
        _check_axes(x, "NCDHW")
        return joint_bilateral(x, guide, (sigma_x, sigma_y, sigma_z), color_sigma, layout="NCDHW")


class JointBilateralFilterFunction3dCPU(JointBilateralFilterFunction3dGPU):
    """The same as `JointBilateralFilterFunction3dGPU`."""


def _check_axes(x: Any, layout: str) -> None:
    if isinstance(x, Tensor) and x.ndim != len(layout):
        axes = ", ".join("BCXYZ"[: len(layout)])
        raise ValueError(f"x has shape {tuple(x.shape)}, but this filter needs the axes ({axes}).")


class _Filter(PublicModule):
    """A filter that holds its sigmas as parameters, each of one number."""

    def __init__(self, use_gpu: bool, radius: Radius, **sigmas: Sigma) -> None:
        super().__init__()
        self.use_gpu = use_gpu
        self.radius = radius
        for name, sigma in sigmas.items():
            value = torch.as_tensor(sigma).detach().clone()
            if value.numel() != 1 or not (value.is_meta or 0 < abs(value.item()) < torch.inf):
                raise ValueError(f"{name}={sigma!r} must be one number, finite and not 0.")
            value = value if value.is_floating_point() else value.to(torch.get_default_dtype())
            self.register_parameter(name, torch.nn.Parameter(value))

    def extra_repr(self) -> str:
        parts = [f"{n}={p.item():.4g}" for n, p in self.named_parameters() if not p.is_meta]
        return ", ".join([*parts, f"radius={self.radius!r}"])


class _Filter2d(_Filter):
    def __init__(
        self,
        sigma_x: Sigma,
        sigma_y: Sigma,
        color_sigma: Sigma,
        use_gpu: bool = True,
        *,
        radius: Radius = None,
    ) -> None:
        super().__init__(use_gpu, radius, sigma_x=sigma_x, sigma_y=sigma_y, color_sigma=color_sigma)

    def _filter(
        self, function: Callable[..., Tensor], mask: Tensor | None, *images: Tensor
    ) -> Tensor:
        _check_axes(images[0], "NCHW")
        spatial = self.sigma_x, self.sigma_y
        return function(
            *images, spatial, self.color_sigma, radius=self.radius, mask=mask, layout="NCHW"
        )


class _Filter3d(_Filter):
    def __init__(
        self,
        sigma_x: Sigma,
        sigma_y: Sigma,
        sigma_z: Sigma,
        color_sigma: Sigma,
        use_gpu: bool = True,
        *,
        radius: Radius = None,
    ) -> None:
        spatial = {"sigma_x": sigma_x, "sigma_y": sigma_y, "sigma_z": sigma_z}
        super().__init__(use_gpu, radius, **spatial, color_sigma=color_sigma)

    def _filter(
        self, function: Callable[..., Tensor], mask: Tensor | None, *images: Tensor
    ) -> Tensor:
        _check_axes(images[0], "NCDHW")
        spatial = self.sigma_x, self.sigma_y, self.sigma_z
        return function(
            *images, spatial, self.color_sigma, radius=self.radius, mask=mask, layout="NCDHW"
        )


class JointBilateralFilter3d(_Filter3d):
    """`joint_bilateral` with trainable sigmas, on NCDHW tensors: ``layer(x, guide, mask=None)``.

    Parameters
    ----------
    sigma_x, sigma_y, sigma_z
        The first values of the spatial sigmas, for axes 2, 3 and 4.
    color_sigma
        The first value of the range sigma.
    use_gpu
        Changes nothing: the layer runs where its input lives.
    radius
        Fixes the window, which otherwise follows the sigmas.

    Examples
    --------
    >>> import torch, cupyops.torch
    >>> layer = cupyops.torch.JointBilateralFilter3d(1, 1, 1, 0.2)
    >>> layer(torch.rand(1, 1, 8, 8, 8), torch.rand(1, 1, 8, 8, 8)).sum().backward()
    >>> list(layer.state_dict())
    ['sigma_x', 'sigma_y', 'sigma_z', 'color_sigma']
    """

    def forward(self, x: Tensor, guide: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._filter(joint_bilateral, mask, x, guide)


class BilateralFilter3d(_Filter3d):
    """`bilateral` with trainable sigmas: ``layer(x, mask=None)``. See `JointBilateralFilter3d`."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._filter(bilateral, mask, x)


class JointBilateralFilter2d(_Filter2d):
    """`JointBilateralFilter3d` for NCHW tensors, without `sigma_z`."""

    def forward(self, x: Tensor, guide: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._filter(joint_bilateral, mask, x, guide)


class BilateralFilter2d(_Filter2d):
    """`BilateralFilter3d` for NCHW tensors, without `sigma_z`."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._filter(bilateral, mask, x)
