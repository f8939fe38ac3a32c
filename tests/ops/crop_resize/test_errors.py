"""Each error names the image or the argument, in every front end."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from PIL import Image

import cupyops as co
import cupyops.jax
import cupyops.torch
from tests import backends
from tests.images import noise

A, B, BOX = noise((3, 20, 30)), noise((3, 9, 8)), (0, 0, 5, 5)

MISTAKES = {
    "images is an empty list": ([], {}),
    r"images\[2\] has type .*float16, but images\[0\]": ([A, B, B.astype("float16")], {}),
    r"images\[1\] has shape \(2, 9, 8\).* same channels": ([A, B[:2]], {}),
    r"images\[1\] has shape \(9, 8\).* same axes": ([A, B[0]], {}),
    r"images\[1\] has shape \(1, 3, 9, 8\).* same axes": ([A, B[None], B[0]], {}),
    r"images\[1\] has shape \(3, 0, 8\).* from 1": ([A, B[:, :0]], {}),
    r"images\[0\] .* no batch axis": ([A[None]], {}),
    "a batch needs the axis N": (A, {}),
    "the spatial axes HW": (A[None, None], {}),
    r"box of images\[1\].* height 9 and width 8, leaves": ([A, B], {"boxes": [BOX, (5, 0, 5, 5)]}),
    r"box of images\[0\].* leaves": ([A, B], {"boxes": [(0, -1, 5, 5), BOX]}),
    r"box of images\[1\].* is empty": (np.stack([A, A]), {"boxes": [BOX, (1, 1, 0, 5)]}),
    r"boxes has shape \(3, 4\), but there are 2 images": ([A, B], {"boxes": [BOX] * 3}),
    r"boxes has shape \(4,\)": ([A], {"boxes": BOX}),
    "boxes has type float.* integers": ([A], {"boxes": [(0.1, 0.1, 0.5, 0.5)]}),
    "boxes has rows of different lengths": ([A, B], {"boxes": [BOX, BOX[:3]]}),
    "boxes has type float": ([A, B], {"boxes": [BOX, (0, 0, 4.5, 5)]}),
    r"flip has shape \(1,\), but there are 2": ([A, B], {"flip": [True]}),
    "resized must hold numbers from 1": ([A, B], {"resized": [(3, 3), (0, 3)]}),
    r"resized=\(0.5,\) must hold integers": ([A], {"resized": 0.5}),
    "resized would make a crop's longer side": ([A], {"resized": 2**24}),
    r"std=\(1, 0, 1\) holds 0": ([A], {"std": (1, 0, 1)}),
    "mean has 2 values, but the images have 3 channels": ([A], {"mean": (0, 1)}),
    "mean": ([A], {"mean": float("nan")}),
    "dtype=uint8 must be one of": ([A], {"dtype": "uint8"}),
    "out_layout": ([A], {"out_layout": "CHW"}),
    r"size=\(4, 4, 4\)": ([A], {"size": (4, 4, 4)}),
    r"size=\(True,\) must hold integers": ([A], {"size": True}),
    "mode": ([A], {"mode": "cubic"}),
    "holds labels": ([A.astype("int32")], {"mode": "nearest", "mean": 0}),
}
FRONT_ENDS = [(co, np.asarray), (cupyops.torch, torch.tensor), (cupyops.jax, jnp.asarray)]


def assert_refused(module, put, message):
    images, options = MISTAKES[message]
    images = [*map(put, images)] if isinstance(images, list) else put(images)
    with pytest.raises((ValueError, TypeError), match=message):
        module.crop_resize(images, **{"size": 4, **options})


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake(backend, message):
    for module, put in FRONT_ENDS if backend.name == "cpu" else [(co, backend.put)]:
        assert_refused(module, put, message)


def test_a_mean_in_the_units_of_bytes_gets_a_warning(backend):
    with pytest.warns(UserWarning, match="mean is over 1, but uint8"):
        co.crop_resize([backend.put(noise((3, 9, 9), "uint8"))], 4, mean=(123.7, 116.3, 103.5))


def test_an_unknown_argument_of_vjp():
    with pytest.raises(TypeError, match=r"crop_resize\(\) .* 'box'"):
        co.vjp(co.crop_resize, [A], 4, box=BOX)


def test_devices_that_differ(emulator, monkeypatch):
    put = backends.on_emulator(emulator, monkeypatch).put
    with pytest.raises(TypeError, match=r"images\[2\] is on cpu"):
        co.crop_resize([put(A), put(B), B], 4)
    with pytest.raises(TypeError, match="boxes is on"):
        co.crop_resize([A], 4, boxes=put(np.array([BOX])))
    with pytest.raises(TypeError, match=r"images\[1\] is on meta"):
        cupyops.torch.crop_resize([torch.tensor(A), torch.tensor(B, device="meta")], 4)


def test_a_list_with_something_else_in_it():
    with pytest.raises(TypeError, match=r"images\[1\]"):
        co.crop_resize([A, "cat.jpg"], 4)
    with pytest.raises(TypeError, match=r"images\[1\]"):
        cupyops.torch.crop_resize([torch.tensor(A), B], 4)


def test_pil_images():
    colour, grey = Image.new("RGB", (9, 9)), Image.new("L", (9, 9))
    with pytest.raises(TypeError, match=r"images\[1\] is a PIL image in mode L"):
        co.crop_resize([colour, grey], 4)
    with pytest.raises(TypeError, match=r"Pass \[image\]"):
        co.crop_resize(colour, 4)
    with pytest.raises(ValueError, match="out_layout"):
        co.crop_resize([colour], 4, layout="CHW")
    with pytest.raises((ValueError, TypeError), match="palette"):
        co.crop_resize([colour.convert("P")], 4)
