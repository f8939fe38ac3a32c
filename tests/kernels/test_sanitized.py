"""What compute-sanitizer watches covers every kernel."""

from cupyops.runtime.kernel import SOURCES
from tests import backends, sanitized


def test_the_sanitizers_subset_reaches_every_kernel(emulator, monkeypatch):
    backend = backends.on_emulator(emulator, monkeypatch)
    for part in sanitized.PARTS:
        part(backend.put)
    kernels = {launch.kernel for launch in emulator.launched}
    assert {k.name for k in kernels if not k.text} == {path.stem for path in SOURCES.glob("*/*.cu")}
    generated = "".join(kernel.text for kernel in kernels)
    helpers = (
        "border_point",
        "store_runs",
        "block_total",
        "lies_in",
        "store_sums",
        "forget",
        "goes_on",
    )
    for helper in (*helpers, "mirror", "singular_sum", "singular_shrunk", "singular_pulled"):
        assert helper in generated
