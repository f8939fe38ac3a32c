"""Bad input is refused before any launch, with its cause."""

import numpy as np
import pytest

import cupyops as co
from tests.images import noise

BAD_OPTIONS = [
    ({"window": 10}, ValueError, "window=10 must be an odd integer"),
    ({"window": 7.5}, ValueError, "window=7.5 must be an odd integer"),
    ({"window": 1}, ValueError, "window=1 must lie between 3 and 63"),
    ({"window": 65}, ValueError, "window=65 must lie between 3 and 63"),
    ({"window": [11, 11, 11]}, ValueError, "window has 3 values, but x has 2 spatial axes"),
    ({"window": (1, 1)}, ValueError, "window=1 must lie between 3 and 63"),
    ({"window": (3, 4)}, ValueError, r"window=\(3, 4\) must be an odd integer"),
    ({"window": (3, "5")}, TypeError, "window must be a .* number, not str"),
    ({"window": (21, 3), "padding": "valid"}, ValueError, r"no whole window=\(21, 3\) fits"),
    ({"sigma": ()}, ValueError, "sigma has 0 values, but x has 2 spatial axes"),
    ({"sigma": (1, -1)}, ValueError, "sigma=-1 must lie between"),
    ({"data_range": (1, 0)}, ValueError, r"data_range=\(1, 0\) must be \(low, high\), with low <"),
    ({"data_range": (0, np.nan)}, ValueError, "with low < high"),
    ({"data_range": (0, 1, 2)}, TypeError, r"must be a number, or a pair \(low, high\)"),
    ({"data_range": (None, 1)}, TypeError, r"must be a number, or a pair \(low, high\)"),
    ({"masking": "zeros"}, ValueError, "masking='zeros' is not one of 'weight', 'zero'"),
    ({"luma": "y"}, ValueError, "luma='y' is not one of False, True"),
    ({"luma": True, "layout": "NHW"}, ValueError, r"luma=True needs the three channels .* \(3, 20"),
    ({"luma": True, "layout": "HWC"}, ValueError, "luma=True needs the three channels"),
    ({"window": 21, "padding": "valid"}, ValueError, "20 by 30 pixels, so no whole window=21 fits"),
    ({"padding": "zeros"}, ValueError, "padding='zeros' is not one of 'same', 'valid', 'reflect'"),
    ({"reduction": "sum"}, ValueError, "reduction='sum' is not one of 'mean', 'image', 'none'"),
    ({"reduction": None}, ValueError, "reduction=None is not one of"),
    ({"sample_covariance": "no"}, ValueError, "sample_covariance='no' is not one of False, True"),
    ({"sigma": 0}, ValueError, "sigma=0 must lie between"),
    ({"sigma": float("nan")}, ValueError, "sigma=nan must lie between"),
    ({"k1": -1}, ValueError, "k1=-1 must lie between"),
    ({"k2": 0}, ValueError, "k2=0 must lie between"),
    ({"data_range": 0}, ValueError, "data_range=0 must lie between"),
    ({"data_range": np.ones(())}, TypeError, r"data_range must be .* not ndarray.*float\(\)"),
    ({"layout": "HWCN"}, ValueError, "layout='HWCN' is not a layout"),
    ({"layout": "NCHW"}, ValueError, r"has 4 axes, but x has shape \(3, 20, 30\)"),
    ({"layout": "DHW", "padding": "valid"}, ValueError, "3 by 20 by 30 pixels, so no whole window"),
    ({"win_size": 7}, TypeError, "unexpected keyword argument 'win_size'"),
]

BAD_IMAGES = [
    ((20, 30), (20, 31), "f4", ValueError, r"x has shape \(20, 30\) and y has shape \(20, 31\)"),
    ((20, 30, 3), None, "f4", ValueError, 'default layout "CHW". Pass layout="HWC"'),
    ((2, 20, 30, 3), None, "f4", ValueError, 'default layout "NCHW". Pass layout="NHWC"'),
    ((), None, "f4", ValueError, "from 1 to 5 axes"),
    ((0, 3, 20, 30), None, "f4", ValueError, "a mean of nothing"),
    ((3, 0, 30), None, "f4", ValueError, "a mean of nothing"),
    ((20, 30), None, "c8", TypeError, "x has type complex64. Convert it to its magnitude"),
    ((20, 30), None, "i8", TypeError, "x has type int64. Convert it to float32"),
    ((20, 30), None, "?", TypeError, "x has type bool. Convert it to float32"),
    ((20, 30), None, "i2", ValueError, "x has type int16, which has no usual range"),
]


@pytest.fixture(autouse=True)
def no_launch(monkeypatch):
    def fail(*_):
        pytest.fail("the call was not refused")

    monkeypatch.setattr("cupyops.ops.ssim.cuda.forward", fail)
    monkeypatch.setattr("cupyops.ops.ssim.cpu.forward", fail)


@pytest.mark.parametrize(("options", "error", "message"), BAD_OPTIONS)
def test_bad_options(backend, options, error, message):
    x = backend.put(noise((3, 20, 30)))
    with pytest.raises(error, match=message):
        co.ssim(x, x, **options)


@pytest.mark.parametrize(("shape", "other", "dtype", "error", "message"), BAD_IMAGES)
def test_bad_images(backend, shape, other, dtype, error, message):
    x, y = backend.put(np.zeros(shape, dtype)), backend.put(np.zeros(other or shape, dtype))
    with pytest.raises(error, match=message):
        co.ssim(x, y)


def test_a_side_past_the_limit(backend):
    x = np.broadcast_to(backend.put(noise((1, 1))), (2, 2**29 + 1))
    with pytest.raises(ValueError, match="a side is at most 536870912"):
        co.ssim(x, x)


@pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_mixed_devices(backend):
    x = noise((20, 30))
    with pytest.raises(TypeError, match=r"x is on cpu and y is on (emulator|cuda:0)"):
        co.ssim(x, backend.put(x))
