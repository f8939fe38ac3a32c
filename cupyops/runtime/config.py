"""A report of the installation, for bug reports."""

import os
import platform
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path

from cupyops.runtime import installation
from cupyops.runtime.kernel import SOURCES

_PACKAGES = ("numpy", "scipy", "ml_dtypes", "torch")


def show_config() -> None:
    """Print the versions in use, the GPUs found, and where compiled kernels are cached.

    It also says if torch and CuPy are built for different versions of CUDA.

    Examples
    --------
    >>> import cupyops as co
    >>> co.show_config()
    cupyops...
    """
    from cupyops import __version__

    rows = {"cupyops": __version__, "Python": platform.python_version()}
    rows |= {name: _version(name) for name in _PACKAGES}
    with suppress(ImportError):
        import_module("torch")  # first, as in a user's program, since CuPy takes its libraries
    rows["torch's CUDA"] = installation.torch_cuda() or "none"
    rows["CuPy's wheel"] = ", ".join(installation.cupy_builds()) or "none"
    if fault := installation.mismatch():
        rows["MISMATCH"] = fault
    rows |= _gpu_rows()
    rows["kernel sources"] = str(SOURCES)
    rows["kernel cache"] = os.environ.get("CUPY_CACHE_DIR", str(Path.home() / ".cupy/kernel_cache"))
    for name, value in rows.items():
        print(f"{name:<16}{value}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _gpu_rows() -> dict[str, str]:
    rows = {}
    try:
        cupy = installation.import_cupy()
        rows["CuPy"] = cupy.__version__
        runtime = cupy.cuda.runtime
        for index in range(runtime.getDeviceCount()):
            device = runtime.getDeviceProperties(index)
            rows[f"GPU {index}"] = (
                f"{device['name'].decode()}, sm_{device['major']}{device['minor']}, "
                f"{device['totalGlobalMem'] / 2**30:.0f} GiB"
            )
        driver = runtime.driverGetVersion()
        rows["CUDA driver"] = f"{driver // 1000}.{driver % 1000 // 10}"
        rows["NVRTC"] = "{}.{}".format(*cupy.cuda.nvrtc.getVersion())
    except (ImportError, RuntimeError) as error:
        rows["GPU"] = f"not usable: {error}"
    return rows
