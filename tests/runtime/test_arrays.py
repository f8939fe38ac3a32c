"""Arrays of other packages come in with no copy, and results stay where the inputs are."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import cupyops as co
from cupyops.runtime.arrays import as_array
from tests.images import noise_pair


class OnlyDLPack:
    def __init__(self, array, device=None):
        self._array, self._device = array, device

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device or self._array.__dlpack_device__()


@pytest.mark.parametrize("wrap", [torch.from_numpy, OnlyDLPack, memoryview])
def test_host_arrays_are_not_copied(wrap):
    x, y = noise_pair((20, 30))
    assert np.shares_memory(as_array("x", wrap(x)), x)
    result = co.ssim(wrap(x), wrap(y))
    assert type(result) is np.ndarray
    assert result == co.ssim(x, y)


def test_a_host_tensor_in_bfloat16():
    x, y = noise_pair((20, 30), "bfloat16")
    tensors = [torch.from_numpy(image.astype("f4")).bfloat16() for image in (x, y)]
    assert co.ssim(*tensors) == co.ssim(x, y)


def test_a_lazily_negated_tensor():
    x, y = noise_pair((20, 30))
    assert co.ssim(torch._neg_view(torch.from_numpy(-x)), y) == co.ssim(x, y)


def test_the_other_byte_order_on_the_host():
    x, y = noise_pair((20, 30), "uint16")
    assert co.ssim(x.astype(">u2"), y) == co.ssim(x, y)


@pytest.mark.parametrize(("shape", "layout"), [((20, 30), "HW"), ((4, 30, 3), "HWC")])
def test_pil_images(shape, layout):
    x, y = noise_pair(shape, "uint8")
    expected = co.ssim(x, y, layout=layout)
    assert co.ssim(Image.fromarray(x), Image.fromarray(y)) == expected
    assert co.ssim(x, Image.fromarray(y)) == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.zeros(9, 9, requires_grad=True), r"y is a tensor that requires .* cupyops\.torch"),
        (Image.new("P", (9, 9)), r'y holds palette indices.*convert\("RGB"\)'),
        ("photo.png", "y must be an array of numbers, not str"),
        (None, "y must be an array of numbers, not NoneType"),
        (OnlyDLPack(np.zeros((9, 9)), device=(10, 0)), "y is on DLPack device type 10"),
    ],
)
def test_what_is_not_an_image(value, message):
    with pytest.raises(TypeError, match=message):
        co.ssim(np.zeros((9, 9)), value)


def test_importing_loads_no_framework():
    code = "import sys, cupyops, cupyops.proximal\n"
    code += "assert not {'torch', 'jax', 'cupy', 'dask'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("framework", ["torch", "jax", "dask"])
def test_an_adapter_without_its_framework_names_the_extra(framework):
    code = f"import sys; sys.modules['{framework}'] = None; import cupyops.{framework}"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"Install cupyops with its extra {framework}" in process.stderr
