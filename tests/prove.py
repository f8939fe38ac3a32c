"""Prove the package on a GPU: pytest with every sweep in full, beside compute-sanitizer's tools."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.backends import has_gpu

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
SUBSET = [sys.executable, "-m", "tests.sanitized"]


def sanitize(tool):
    """Whether it found nothing. Racecheck's warnings count too."""
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *SUBSET]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    report = process.stdout
    clean = not process.returncode and ("SUMMARY: 0 errors" in report or "SUMMARY: 0 haz" in report)
    if not clean:
        print(report)
    return clean


def main():
    if not has_gpu():
        sys.exit("This needs an NVIDIA GPU and CuPy.")
    pytest = [sys.executable, "-m", "pytest", "-n", "auto", "--sweeps", *sys.argv[1:]]
    with subprocess.Popen(pytest) as suite, ThreadPoolExecutor() as threads:
        subprocess.run(SUBSET, check=True)  # so that the tools find the kernels compiled
        clean = dict(zip(TOOLS, threads.map(sanitize, TOOLS), strict=True))
    passed = {"pytest": not suite.returncode, **clean}
    for name, verdict in passed.items():
        print(f"{name:<10}{'passed' if verdict else 'FAILED'}")
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
