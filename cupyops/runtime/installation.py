"""Imports CuPy, and says which one to install. It must be built for the same CUDA as torch."""

import re
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from types import ModuleType

_MAJORS = (12, 13)
_OTHER_TORCH = "Install a torch for CUDA 12 or 13"


def import_cupy() -> ModuleType:
    try:
        import cupy
    except ImportError as error:
        advice = mismatch() or f"Install cupyops with its extra {_extra()}."
        raise type(error)(f"Data on a GPU needs CuPy, but: {error}. {advice}") from error
    if cupy.__version__.startswith("13."):
        _load_nvrtc()
    return cupy  # type: ignore[no-any-return]


def explained(error: Exception) -> Exception | None:
    """Return a better error than one from loading a CUDA library, if a mismatch is its cause."""
    is_of_loading = isinstance(error, ImportError) or re.search(r"\.so\b|\.dll\b", str(error))
    if is_of_loading and (fault := mismatch()) and fault not in str(error):
        return ImportError(f"{error}\n{fault}")
    return None


def mismatch() -> str | None:
    """Describe the fault if torch is loaded, and CuPy is for another major version of CUDA."""
    major, builds = _torch_major(), cupy_builds()
    if major is None or not builds or builds == [f"cupy-cuda{major}x"]:
        return None
    fault = f"torch is built for CUDA {major}, but the installed CuPy is {' and '.join(builds)}"
    if major not in _MAJORS:
        return f"{fault}. {_OTHER_TORCH}."
    return (
        f"{fault}. CuPy uses the libraries that torch has loaded, so they must match. Run "
        f"pip uninstall {' '.join(builds)}, and install cupyops with its extra {_extra()}."
    )


def cupy_builds() -> list[str]:
    """Return the installed wheels of CuPy that name their CUDA."""
    names = [f"cupy-cuda{major}x" for major in (11, *_MAJORS)]
    return [name for name in names if any(metadata.distributions(name=name))]


def torch_cuda() -> str | None:
    """Return the CUDA version that torch is built for, if it is loaded."""
    torch = sys.modules.get("torch")
    return torch.version.cuda if torch else None


@cache
def _load_nvrtc() -> None:
    """Load NVRTC from torch's wheels, where CuPy 13 does not look. Otherwise it looks elsewhere."""
    with suppress(ImportError, RuntimeError):
        import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc")


def _torch_major() -> int | None:
    return int(version.partition(".")[0]) if (version := torch_cuda()) else None


def _extra() -> str:
    if (major := _torch_major()) in _MAJORS:
        return f"torch-cuda{major}, which matches torch's CUDA and leaves its packages alone"
    if major:
        return f"torch-cuda12 or torch-cuda13. This torch is for CUDA {major}. {_OTHER_TORCH}"
    return "cuda12 or cuda13, whichever matches the CUDA version that nvidia-smi reports"
