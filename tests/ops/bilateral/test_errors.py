import numpy as np
import pytest

import cupyops as co
from cupyops.ops.bilateral import BILATERAL
from cupyops.ops.bilateral.call import Options
from cupyops.runtime.spec import dense
from tests.images import noise
from tests.kernels.nvrtc import TARGETS

SHAPE = (2, 1, 8, 9)

BAD = [
    ({"guide": (2, 1, 9, 8)}, r"guide has shape \(2, 1, 9, 8\).* differ in spatial shape"),
    ({"guide": (3, 1, 8, 9)}, r"guide has shape \(3, 1, 8, 9\).* differ in batch size"),
    ({"guide": (8, 9)}, 'Both must have the axes "NCHW"'),
    ({"guide": (2, 33, 8, 9)}, "guide has 33 channels, but a guide has from 1 to 32"),
    ({"guide": (2, 0, 8, 9)}, "guide has 0 channels"),
    ({"sigma_spatial": (1, 1, 1)}, r"sigma_spatial has shape \(3,\).* each of the 2 spatial axes"),
    ({"sigma_spatial": ()}, r"sigma_spatial has shape \(0,\)"),
    ({"sigma_spatial": [(1, 1), 1]}, "each must be one number"),
    ({"sigma_range": (1, 1)}, r"sigma_range has shape \(2,\), but it must be one number"),
    ({"sigma_spatial": (1, 0)}, "sigma_spatial has the value 0.0, but it must be finite and not 0"),
    ({"sigma_spatial": np.nan, "radius": 2}, "sigma_spatial has the value nan"),
    ({"sigma_range": 0}, "sigma_range has the value 0.0"),
    ({"sigma_range": np.float32(np.inf)}, "sigma_range has the value inf"),
    ({"radius": 65}, "The radius is 65, but in 2D it is at most 64"),
    ({"sigma_spatial": 1e300}, "at most 64.* 2.5 times sigma_spatial"),
    ({"x": (2, 2, 2), "guide": (2, 2, 2), "layout": "DHW", "radius": 33}, "in 3D it is at most 32"),
    ({"radius": (1, 2, 3)}, r"radius=\(1, 2, 3\) has 3 values"),
    ({"radius": -1}, "radius=-1 must be an integer of 0 or more"),
    ({"radius": 1.5}, "radius=1.5 must be an integer"),
    ({"x": (8, 9, 3)}, 'does not look like the default layout "CHW"'),
]


@pytest.mark.parametrize(("changes", "message"), BAD)
def test_bad_values(backend, changes, message):
    arguments = {"x": SHAPE, "guide": SHAPE, "sigma_spatial": 1, "sigma_range": 1} | changes
    images = {name: backend.put(noise(arguments[name])) for name in ("x", "guide")}
    with pytest.raises(ValueError, match=message):
        co.joint_bilateral(**arguments | images)


def test_sigmas_that_are_read_back_are_checked(backend):
    x, good, bad = map(backend.put, (noise(SHAPE), np.float32(1), np.float32(0)))
    with pytest.raises(ValueError, match="sigma_spatial has the value 0"):
        co.bilateral(x, bad, good)
    with pytest.raises(ValueError, match="sigma_range has the value 0"):
        co.bilateral(x, good, bad)


def test_bad_types():
    x = noise(SHAPE)
    with pytest.raises(TypeError, match="guide has type int64"):
        co.joint_bilateral(x, x.astype(np.int64), 1, 1)
    with pytest.raises(
        TypeError, match="sigma_range must be a number or an array of numbers, not NoneType"
    ):
        co.bilateral(x, 1, None)
    with pytest.raises(TypeError, match="sigma_spatial has type complex128"):
        co.bilateral(x, 1j, 1)
    with pytest.raises(TypeError, match="The result has type uint8, so it has no gradients"):
        co.vjp(co.bilateral, noise(SHAPE, "uint8"), 1, 30, wrt=(2,))


@pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_inputs_on_different_devices(backend):
    x = noise(SHAPE)
    with pytest.raises(TypeError, match=r"x is on \S+ and guide is on cpu\."):
        co.joint_bilateral(backend.put(x), x, 1, 1)
    with pytest.raises(TypeError, match="x is on cpu and sigma_range is on"):
        co.bilateral(x, 1, backend.put(np.float32(1)))


def test_a_window_that_a_small_gpu_cannot_hold():
    specs = [dense((1, 32, 99, 99), "float64"), *[dense((), "float64")] * 2]
    outputs = BILATERAL.forward(specs, Options((64,)), (0,)).outputs
    step = BILATERAL.backward([*specs, specs[0], *outputs], Options((64,)), (0,))
    assert step.cuda(TARGETS[90])
    with pytest.raises(ValueError, match="bytes of shared memory in float64, but this GPU has"):
        step.cuda(TARGETS[75])
