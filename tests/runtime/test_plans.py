"""Kernel sources, cached plans, and launches on a device that is not the current one."""

import shutil
import sys
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

import cupyops as co
from cupyops.runtime import kernel
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.kernel import Kernel, Launch, struct
from tests import backends
from tests.images import noise_pair


def test_an_edited_header_changes_what_is_compiled(tmp_path, monkeypatch):
    before = Kernel.of("ssim").source()
    assert "#include" not in before
    shutil.copytree(kernel.SOURCES, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "intrinsics.cuh").open("a") as header:
        header.write("// edited\n")
    monkeypatch.setattr(kernel, "SOURCES", tmp_path)
    assert Kernel.of("ssim").source() != before


def test_a_plan_is_made_once(emulator, monkeypatch):
    x, y = map(backends.on_emulator(emulator, monkeypatch).put, noise_pair((20, 30)))
    expected = co.ssim(x, y)
    monkeypatch.setattr("cupyops.ops.ssim.check", lambda *_: pytest.fail("planned again"))
    assert co.ssim(y, x) == expected


def test_a_value_alone_computes_no_gradient(emulator, monkeypatch):
    co.ssim(*map(backends.on_emulator(emulator, monkeypatch).put, noise_pair((20, 30))))
    assert [launch.kernel.name for launch in emulator.launched] == ["ssim", "finish_sum"]
    assert dict(emulator.launched[0].kernel.settings)["GRADIENTS"] == 0


def test_kernels_load_and_launch_on_their_own_device(monkeypatch):
    """A stand-in for CuPy, since machines with two GPUs are rare."""
    current, events = [0], []

    class Device:
        def __init__(self, index):
            self.index = index
            self.attributes = defaultdict(int)

        def __enter__(self):
            current.append(self.index)

        def __exit__(self, *_):
            current.pop()

    def get_function(name):
        events.append(("load", current[-1]))
        return lambda *_, stream, **__: events.append(("launch", current[-1], stream.ptr))

    cupy = SimpleNamespace(
        cuda=SimpleNamespace(Device=Device, runtime=SimpleNamespace(getDevice=lambda: current[-1])),
        RawModule=lambda **_: SimpleNamespace(get_function=get_function),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    launch = Launch(Kernel.of("scale"), 1, 32, 0, struct(size=np.int64(0)), ())
    Gpu(1).load([launch])([], 77)
    assert events == [("load", 1), ("launch", 1, 77)]
    assert current == [0]
