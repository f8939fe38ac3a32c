"""Bad input is refused with its cause."""

import pytest

import cupyops as co
from tests.images import noise

BAD_OPTIONS = [
    ({"size": (0, 5)}, ValueError, r"size=\(0, 5\) must hold numbers from 1 to"),
    ({"size": -3}, ValueError, "size=-3 must hold numbers from 1 to"),
    ({"size": (5, 2**30)}, ValueError, "must hold numbers from 1 to 536870912"),
    ({"size": (5, 5, 3)}, ValueError, "has length 3, but x has 2 spatial axes"),
    ({"size": [5]}, ValueError, "has length 1, but x has 2 spatial axes"),
    ({"size": (5, 2.5)}, TypeError, "must hold integers, not float"),
    ({"size": "55"}, TypeError, "must hold integers, not str"),
    ({}, ValueError, "one of size and scale_factor. Neither was given"),
    ({"size": 5, "scale_factor": 2, "align_corners": True}, ValueError, "scale_factor alone"),
    ({"size": 11, "scale_factor": 0.5}, ValueError, "puts an output 1 samples beyond the edge"),
    (
        {"size": 11, "scale_factor": 0.5, "mode": "nearest", "border": "symmetric"},
        ValueError,
        "mode='nearest' cannot give with border='symmetric'",
    ),
    ({"size": 5, "border": "reflect"}, ValueError, "border='reflect' is not one of 'drop', 'sym"),
    ({"scale_factor": 0}, ValueError, "scale_factor=0 must lie between"),
    ({"scale_factor": float("nan")}, ValueError, "scale_factor=nan must lie between"),
    ({"scale_factor": 0.04}, ValueError, r"turns sides of \(20, 30\) into \(0, 1\)"),
    ({"size": 5, "mode": "cubic"}, ValueError, "mode='cubic' is not one of 'box', 'bilinear'"),
    ({"size": 5, "mode": "box", "antialias": False}, ValueError, "'box' needs antialias=True"),
    ({"size": 5, "first_pass": "depth"}, ValueError, "first_pass='depth' is not one of"),
    ({"size": 5, "align_corners": None}, ValueError, "align_corners=None is not one of"),
]


@pytest.mark.parametrize(("options", "error", "message"), BAD_OPTIONS)
def test_bad_options(backend, options, error, message):
    with pytest.raises(error, match=message):
        co.resize(backend.put(noise((3, 20, 30))), **options)


def test_bad_images(backend):
    with pytest.raises(ValueError, match=r"x has sides \(0, 30\)"):
        co.resize(backend.put(noise((3, 0, 30))), 5)
    with pytest.raises(ValueError, match='Pass layout="HWC"'):
        co.resize(backend.put(noise((20, 30, 3))), 5)
    with pytest.raises(TypeError, match=r"x has type int32\. Convert it to float32"):
        co.resize(backend.put(noise((20, 30), "int32")), 5)
    with pytest.raises(TypeError, match="x has type uint8, which has no gradient"):
        co.vjp(co.resize, backend.put(noise((20, 30), "uint8")), 5)
    with pytest.raises(ValueError, match=r"wrt=\(1,\) must be a tuple of one or more of \[0\]"):
        co.vjp(co.resize, backend.put(noise((20, 30))), 5, wrt=(1,))


@pytest.mark.parametrize(
    ("backend", "side"),
    [
        ("cpu", 2**23),  # past the address space, since a host that overcommits grants less
        ("cpu", 2**28),
        pytest.param("cuda", 2**21, marks=pytest.mark.gpu),
        pytest.param("cuda", 2**28, marks=pytest.mark.gpu),
    ],
    indirect=["backend"],
)
def test_an_output_too_large_for_memory(backend, side, monkeypatch):
    x = backend.put(noise((20, 30)))
    with monkeypatch.context() as patch:
        patch.setattr("cupyops.ops.resize.weights.Axis.band", lambda *_: pytest.fail("too late"))
        with pytest.raises(MemoryError):
            co.resize(x, side)
    assert backend.get(co.resize(x, (20, 30))).tolist() == backend.get(x).tolist()
