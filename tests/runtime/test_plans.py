"""Kernel sources, cached plans, and launches on a device that is not the current one."""

import shutil
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int64
from functools import partial
from operator import setitem
from types import SimpleNamespace

import numpy as np
import pytest

import cupyops as co
from cupyops.runtime import gpu, kernel
from cupyops.runtime.gpu import Gpu
from cupyops.runtime.kernel import Kernel, Launch
from cupyops.runtime.plans import for_any_size
from cupyops.runtime.structs import of_type, struct
from tests import backends
from tests.images import noise_pair


def test_an_edited_header_changes_what_is_compiled(tmp_path, monkeypatch):
    before = Kernel.of("ssim").source()
    assert "#include" not in before
    shutil.copytree(kernel.SOURCES, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "common/intrinsics.cuh").open("a") as header:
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


def test_threads_that_start_at_once_share_one_device(monkeypatch):
    meeting = threading.Barrier(4)

    def slow_gpu(index):
        meeting.wait()
        return object()

    monkeypatch.setattr(gpu, "Gpu", slow_gpu)
    monkeypatch.setattr(gpu, "_GPUS", {})
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(gpu.gpu, [0] * 4))) == 1


@pytest.fixture
def stand_in(monkeypatch):
    """Stands in for CuPy, since machines with two GPUs are rare. It gives the current device, in
    a list, and what has happened."""
    current, events = [0], []

    class Device:
        def __init__(self, index):
            self.index = index
            self.attributes = defaultdict(int)

        def __enter__(self):
            self.previous, current[0] = current[0], self.index

        def __exit__(self, *_):
            current[0] = self.previous

    def get_function(name):
        events.append(("load", current[0]))
        return SimpleNamespace(kernel=SimpleNamespace(ptr=1))

    def launch_kernel(*arguments):
        *_, stream, table, _ = arguments
        values = [c_int64.from_address(at).value for at in (c_int64 * 3).from_address(table)]
        events.append(("launch", current[0], stream, values))

    runtime = SimpleNamespace(getDevice=lambda: current[0], setDevice=partial(setitem, current, 0))
    driver = SimpleNamespace(launchKernel=launch_kernel, ctxGetCurrent=runtime.getDevice)
    cupy = SimpleNamespace(
        __version__="14.2.0",
        cuda=SimpleNamespace(Device=Device, runtime=runtime, driver=driver),
        RawModule=lambda **_: SimpleNamespace(get_function=get_function),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return current, events


def test_kernels_load_and_launch_on_their_own_device(stand_in):
    current, events = stand_in
    launch = Launch(Kernel.of("scale"), 1, 32, 0, struct(**of_type("int64", size=5)), (None, 1))
    with_numbers = launch._replace(parameters=struct(**of_type("float64", numbers=(0, 0))))
    Gpu(1).load([launch, with_numbers])([100, 200], 77, [1.5])
    assert events == [
        ("load", 1),
        ("launch", 1, 77, [5, 0, 200]),
        ("launch", 1, 77, [np.float64(1.5).view(np.int64), 0, 200]),
    ]
    assert current == [0]


def test_plans_that_share_a_launcher_keep_their_own_structs(stand_in):
    (_, events), device = stand_in, Gpu(0)

    @for_any_size
    def plan(forms, options):
        parameters = struct(**of_type("int64", size=forms[0][0][0]))
        return device.load([Launch(Kernel.of("scale"), 1, 32, 0, parameters, (1, 0))])

    launchers = {n: plan([((n,), (1,))], ()) for n in (5, 6, 7)}
    assert launchers[6].func == launchers[7].func
    for n in (7, 6, 5, 7):
        launchers[n]([n + 100, n + 200], 77, ())
        assert events[-1] == ("launch", 0, 77, [n, n + 200, n + 100])
