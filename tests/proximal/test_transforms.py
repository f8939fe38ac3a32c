"""`fft` and `wavelet`: against NumPy and PyWavelets, their launches, and what they refuse."""

import sys

import numpy as np
import pytest

from cupyops import proximal as px
from tests.images import relative_error
from tests.proximal.graphs import launches_of

pywt = pytest.importorskip("pywt")

TOLERANCES = {"float32": 2e-6, "float64": 1e-14, "complex64": 2e-6, "complex128": 1e-14}


def noise(shape, dtype):
    array = np.random.default_rng(0).standard_normal((*shape, 2)) @ [1, 1j]
    return (array if np.dtype(dtype).kind == "c" else array.real).astype(dtype)


def graph_of(operator, x):
    return px.CompGraph(operator(px.Variable(x.shape, complex=np.iscomplexobj(x))))


@pytest.mark.sweep(16)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("name", ["fft", "ifft"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((97,), None),
        ((1, 1), None),
        ((3, 18, 20), (1, 2)),
        ((19, 22, 3), (1, 0)),
        ((5, 21, 6), -2),
        ((4, 3, 2, 5, 6), (0, 1, 3, 4)),
    ],
)
def test_fft_is_numpys(backend, shape, axes, name, centered, dtype):
    x = noise(shape, dtype)
    graph = graph_of(lambda v: getattr(px, name)(v, axes, centered=centered), x)
    axes = None if axes is None else tuple(np.atleast_1d(axes))
    expected = np.fft.ifftshift(x, axes) if centered else x
    expected = getattr(np.fft, f"{name}n")(expected.astype("complex128"), None, axes, "ortho")
    expected = np.fft.fftshift(expected, axes) if centered else expected
    result = graph.forward(backend.put(x))
    assert result.dtype == np.promote_types(dtype, "complex64")
    assert np.abs(backend.get(result) - expected.ravel()).max() < 5 * TOLERANCES[dtype]
    back = backend.get(graph.adjoint(result))
    assert back.dtype == dtype
    assert np.abs(back - x.ravel()).max() < 5 * TOLERANCES[dtype]
    assert graph.norm_bound == pytest.approx(1, 1e-6)


@pytest.mark.parametrize("side", [300, 301])
def test_what_surrounds_a_transform_takes_one_kernel_on_each_side(side):
    maps, mask = noise((8, side, side), "complex64"), np.eye(side)
    coils = maps * px.broadcast_to(px.Variable(mask.shape, complex=True), maps.shape)
    graph = px.CompGraph(mask * px.fft(coils, (1, 2), centered=True))
    for program in (graph._forward, graph._adjoint):
        lowered = program.lowered("float32")
        assert [isinstance(step, str) for step in lowered.outline] == [False, True, False]
    assert len(launches_of([graph._forward])) == 2


def test_the_bound_of_coils_is_tight():
    maps = noise((8, 6, 7), "complex128")
    maps /= np.linalg.norm(maps, axis=0)
    for is_complex in (False, True):
        coils = maps * px.broadcast_to(px.Variable((6, 7), complex=is_complex), maps.shape)
        assert px.CompGraph(px.fft(coils, (1, 2))).norm_bound == pytest.approx(1, 1e-6)


WAVELETS = [
    ((600,), None, "db4", 3),
    ((8,), None, "db10", 3),
    ((3, 40), -1, "sym5", 2),
    ((72, 264), None, "db4", 3),
    ((34, 18), None, "haar", 1),
    ((2, 48, 16, 3), (1, 2), "coif1", 4),
    ((16, 21), 0, "db2", 2),
    ((8, 3, 12), (2, 0), "db3", 2),
    ((4, 68), None, "coif17", 1),
    ((24, 40, 72), None, "db4", 3),
    ((2, 4, 8, 4), (1, 2, 3), "sym7", 2),
    ((4, 2, 6), None, "db30", 1),
]


@pytest.mark.sweep(14)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("shape", "axes", "name", "levels"), WAVELETS)
@pytest.mark.filterwarnings("ignore:Level value")
def test_wavelet_is_pywavelets(backend, shape, axes, name, levels, dtype):
    x = noise(shape, dtype)
    graph = graph_of(lambda v: px.wavelet(v, name, levels, axes), x)
    axes = None if axes is None else tuple(np.atleast_1d(axes))
    bands = pywt.wavedecn(x.astype("complex128"), name, "periodization", levels, axes)
    expected = pywt.coeffs_to_array(bands, axes=axes)[0].ravel()
    result = graph.forward(backend.put(x))
    assert result.dtype == dtype
    assert np.abs(backend.get(result) - expected).max() < 5 * TOLERANCES[dtype]
    # PyWavelets' symlets are orthogonal only to about 1e-11.
    back = backend.get(graph.adjoint(result))
    assert np.abs(back - x.ravel()).max() < max(5 * TOLERANCES[dtype], 1e-9 * ("sym" in name))


def test_every_orthogonal_wavelet_is_taken():
    x = noise((16,), "float64")
    for name in (
        each for family in ("haar", "db", "sym", "coif") for each in pywt.wavelist(family)
    ):
        expected = np.concatenate(pywt.dwt(x, name, "periodization"))
        assert relative_error(px.wavelet(x, name, 1).value, expected) < 1e-14


def test_a_level_is_one_launch(emulator, monkeypatch):
    from tests import backends

    backend, x = backends.on_emulator(emulator, monkeypatch), noise((2, 32, 48), "complex64")
    emulator.launched.clear()
    graph_of(lambda v: px.wavelet(v, levels=4, axes=(1, 2)), x).forward(backend.put(x))
    assert len(emulator.launched) == 4


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((16,), {"name": "bior2.2"}, ValueError, "'bior2.2' is not orthogonal. Write .*db4"),
        ((16,), {"name": "dmey"}, ValueError, "not orthogonal"),
        ((16,), {"name": "morl"}, ValueError, "no discrete wavelet"),
        ((16,), {"name": pywt.Wavelet("db2")}, TypeError, "a wavelet's name, not Wavelet"),
        ((16, 21), {}, ValueError, r"8 must divide.*wavelet\(pad\(x, \[\(0, 0\), \(0, 3\)\]\)\)"),
        ((16,), {"levels": 0}, ValueError, "levels=0"),
        ((16,), {"levels": 1.5}, ValueError, "levels=1.5"),
        ((8, 8, 8, 8), {}, ValueError, "one to three axes"),
        ((8, 8, 8), {"name": "db31"}, ValueError, "62 taps.*at most 60"),
        ((16,), {"axes": 1}, ValueError, "distinct axes"),
        ((), {}, ValueError, "no axis"),
    ],
)
def test_what_wavelet_refuses(shape, options, error, message):
    with pytest.raises(error, match=message):
        px.wavelet(px.Variable(shape), **options)


def test_wavelet_names_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pywt", None)
    with pytest.raises(ImportError, match="pip install PyWavelets"):
        px.wavelet(px.Variable(8))
