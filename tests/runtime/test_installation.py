"""A user whose CuPy is missing, or does not match torch, is told what to install."""

import configparser
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cupyops as co
from cupyops import proximal as px
from cupyops.runtime import fourier, gpu, installation
from tests.runtime.test_arrays import OnlyDLPack

NO_CUFFT = ImportError("libcufft.so.12: cannot open shared object file")


@pytest.fixture
def installed(monkeypatch):
    def pretend(torch_cuda, *builds):
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(installation, "cupy_builds", lambda: list(builds))

    return pretend


@pytest.mark.parametrize(
    ("torch_cuda", "advice"),
    [
        (None, "extra cuda12 or cuda13"),
        ("12.1", "extra torch-cuda12,"),
        ("13.0", "extra torch-cuda13,"),
        ("11.8", "Install a torch for CUDA 12 or 13"),
    ],
)
def test_gpu_data_without_cupy_names_the_extra(monkeypatch, installed, torch_cuda, advice):
    installed(torch_cuda)
    monkeypatch.setitem(sys.modules, "cupy", None)
    x = OnlyDLPack(np.zeros((9, 9)), device=(2, 0))
    with pytest.raises(ModuleNotFoundError, match=advice):
        co.ssim(x, x)


def test_show_config(capsys, monkeypatch, installed):
    installed("12.8", "cupy-cuda12x")
    monkeypatch.setenv("CUPY_CACHE_DIR", "elsewhere")
    co.show_config()
    report = capsys.readouterr().out
    assert all(word in report for word in (co.__version__, np.__version__, "GPU", "elsewhere"))
    assert "MISMATCH" not in report


@pytest.mark.parametrize("builds", [["cupy-cuda13x"], ["cupy-cuda12x", "cupy-cuda13x"]])
def test_show_config_names_a_mismatch(capsys, installed, builds):
    installed("12.8", *builds)
    co.show_config()
    (line,) = [row for row in capsys.readouterr().out.splitlines() if row.startswith("MISMATCH")]
    assert all(
        part in line for part in ("CUDA 12", f"uninstall {' '.join(builds)}", "torch-cuda12")
    )


def test_only_a_library_that_fails_to_load_is_blamed_on_a_mismatch(installed):
    installed("12.8", "cupy-cuda13x")
    for error in (NO_CUFFT, RuntimeError("CuPy failed to load libnvrtc.so.13")):
        assert "torch is built for CUDA 12" in str(installation.explained(error))
    assert installation.explained(RuntimeError("out of memory")) is None
    installed("13.0", "cupy-cuda13x")
    assert installation.explained(NO_CUFFT) is None


@pytest.mark.gpu
def test_a_fourier_transform_under_a_mismatch(cupy, monkeypatch, installed):
    def fail(*_, **__):
        raise NO_CUFFT

    installed("12.8", "cupy-cuda13x")
    monkeypatch.setattr(fourier, "_library", fail)
    gpu.current_gpu().fourier.cache_clear()
    graph = px.CompGraph(px.conv(np.tri(17), px.Variable((32, 32))))
    with pytest.raises(ImportError, match=r"libcufft.*\ntorch is built for CUDA 12[^\n]*$"):
        graph.forward(cupy.ones(32 * 32))


@pytest.mark.parametrize("major", [12, 13])
def test_the_extras_for_torch_ask_for_none_of_its_packages(major):
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    extra = setup["options.extras_require"][f"torch-cuda{major}"]
    assert extra.split() == [f"cupy-cuda{major}x>=13.6", "cuda-pathfinder", "ml_dtypes"]
