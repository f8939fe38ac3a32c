"""A report of the installation, for bug reports."""

import os
import platform
from importlib import metadata
from pathlib import Path

from cupyops.runtime.gpu import import_cupy
from cupyops.runtime.kernel import SOURCES

_PACKAGES = ("numpy", "scipy", "ml_dtypes", "torch")


def show_config() -> None:
    """Print the versions in use, the GPUs found, and where compiled kernels are cached.

    Examples
    --------
    >>> import cupyops as co
    >>> co.show_config()
    cupyops...
    """
    from cupyops import __version__

    rows = {"cupyops": __version__, "Python": platform.python_version()}
    rows |= {name: _version(name) for name in _PACKAGES}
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
        cupy = import_cupy()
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
