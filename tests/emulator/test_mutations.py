"""The emulator's tests fail when a barrier or a bounds check is taken out of a kernel."""

import re
from contextlib import nullcontext

import pytest

from cupyops.runtime.kernel import Kernel
from tests import backends
from tests.emulator.device import Emulator
from tests.images import noise, noise_pair
from tests.ops.bilateral import oracle as bilateral
from tests.ops.ssim.oracle import assert_matches_definition

BARRIER = re.escape("__syncthreads();")
BARRIERS = len(re.findall(BARRIER, Kernel.of("ssim").source()))
WINDOW_BARRIERS = len(re.findall(BARRIER, Kernel.of("bilateral").source()))

BOUNDS_CHECKS = {
    "rows loaded": ("min(unsigned(first + r), unsigned(height - 1))", "first + r"),
    "rows stored": ("if (row == first + r) column[row]", "column[first + r]"),
    "columns loaded": ("min(max(column, 0), t.width - 1)", "column"),
    "columns stored": ("if (!place.owned) return;", ""),
    "slabs": ("min(max(wide, int64(0)) / t.pitch, t.slabs_per_group - 1)", "wide / t.pitch"),
    "packets": (" && first + PACKET <= p.size", ""),
    "partial sums": ("i < p.count", "i <= p.count"),
}


def without_barrier(source, index):
    barrier = list(re.finditer(BARRIER, source))[index]
    return f"{source[: barrier.start()]};{source[barrier.end() :]}"


def exercise(edit, cache, monkeypatch):
    backend = backends.on_emulator(Emulator(cache, edit=edit), monkeypatch)
    x, y = (backend.put(50 + image) for image in noise_pair((3, 45, 101)))
    for reduction in ("mean", "none"):
        assert_matches_definition(backend, x, y, reduction=reduction)


def test_the_kernels_as_they_are_pass(emulator_cache, monkeypatch):
    exercise(lambda source: source, emulator_cache, monkeypatch)


@pytest.mark.parametrize("index", range(BARRIERS))
def test_every_barrier_is_missed(index, emulator_cache, monkeypatch):
    def edit(source):
        return without_barrier(source, index) if "void __launch_bounds__" in source else source

    with pytest.raises(AssertionError):
        exercise(edit, emulator_cache, monkeypatch)


@pytest.mark.parametrize("index", [None, *range(WINDOW_BARRIERS)])
def test_every_barrier_of_the_window_is_missed(index, emulator_cache, monkeypatch):
    def edit(source):
        return source if index is None else without_barrier(source, index)

    backend = backends.on_emulator(Emulator(emulator_cache, edit=edit), monkeypatch)
    images = [backend.put(noise((channels, 20, 33))) for channels in (6, 1)]
    with nullcontext() if index is None else pytest.raises(AssertionError):
        bilateral.assert_matches_definition(backend, images, 1, 0.3, wrt=(), layout="CHW")


@pytest.mark.parametrize(("check", "without"), BOUNDS_CHECKS.values(), ids=BOUNDS_CHECKS)
def test_a_bounds_check_is_missed(check, without, emulator_cache, monkeypatch):
    with pytest.raises(AssertionError):
        exercise(lambda source: source.replace(check, without), emulator_cache, monkeypatch)
