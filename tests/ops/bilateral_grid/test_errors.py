"""Bad input is refused before any launch, with its cause."""

import numpy as np
import pytest

import cupyops as co
from tests.images import noise

IMAGES, GRIDS = (2, 3, 20, 30), (2, 12, 8, 4, 4)

# The shapes of x, the grid and the guide; the layout; and the message.
BAD_SHAPES = [
    (
        IMAGES,
        (2, 9, 8, 4, 4),
        None,
        None,
        r"grid has 9 channels, which do not fit x's 3.*4, 8, 12, 16",
    ),
    (IMAGES, (2, 20, 8, 4, 4), None, None, "grid has 20 channels.* K is at most 4"),
    (IMAGES, (2, 8, 4, 4, 3), None, "NHWC", 'x has 30 channels in layout "NHWC".* from 1 to 4'),
    ((2, 4, 9, 9), GRIDS, (2, 9, 9), None, "grid has 12 channels, which do not fit x's 4"),
    ((9, 9), (4, 8, 4, 4), (9, 9), None, "with no axis C, K is 1"),
    (IMAGES, GRIDS[1:], None, None, r"needs a grid of shape \(2, K.*, or 1 in place of"),
    (
        IMAGES,
        (3, *GRIDS[1:]),
        None,
        None,
        r"grid has shape \(3, 12, 8, 4, 4\), but x has shape \(2,",
    ),
    (IMAGES[1:], GRIDS, None, None, r"needs a grid of shape \(K"),
    ((2, *IMAGES), (1, *GRIDS), None, "NTCHW", "1 in place of the last batch axes"),
    (IMAGES, (2, 12, 65, 4, 4), None, None, "from 1 to 64 levels"),
    (IMAGES, (2, 12, 8, 0, 4), None, None, "from 1 to 16777216 rows and columns"),
    ((2, 3, 9, 9, 9), GRIDS, None, None, "needs the spatial axes H and W"),
    (
        (2, 1, 9, 9),
        (2, 2, 8, 4, 4),
        None,
        None,
        "default guide needs the three channels.* Pass guide",
    ),
    (IMAGES, GRIDS, IMAGES, None, r"guide has shape .* x's without C, \(2, 20, 30\)"),
    (IMAGES, GRIDS, (20, 30), None, r"guide has shape \(20, 30\)"),
    ((20, 30, 3), GRIDS[1:], None, None, 'Pass layout="HWC"'),
]


@pytest.mark.parametrize(("shape", "nodes", "guide", "layout", "message"), BAD_SHAPES)
def test_bad_shapes(backend, shape, nodes, guide, layout, message):
    x, grid, guide = (each and backend.put(noise(each)) for each in (shape, nodes, guide))
    with pytest.raises(ValueError, match=message):
        co.bilateral_grid(x, grid, guide=guide, layout=layout)


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("x", "int16", "x has type int16, which has no usual range"),
        ("guide", "int16", "guide has type int16, which has no usual range"),
        ("guide", "bool", "guide has type bool"),
        ("grid", "uint8", "grid has type uint8. Convert it to float32"),
    ],
)
def test_bad_types(backend, name, dtype, message):
    shapes = {"x": IMAGES, "grid": GRIDS, "guide": (2, 20, 30)}
    arrays = {k: backend.put(np.zeros(v, dtype if k == name else "f4")) for k, v in shapes.items()}
    with pytest.raises(TypeError, match=message):
        co.bilateral_grid(**arrays)


def test_no_gradient_for_a_guide_that_was_not_given():
    with pytest.raises(ValueError, match=r"one or more of \[0, 1\]"):
        co.vjp(co.bilateral_grid, noise(IMAGES), noise(GRIDS), wrt=(2,))
