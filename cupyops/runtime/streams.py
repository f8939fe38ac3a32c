"""Changes CuPy's current stream for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


@contextmanager
def using(cupy: ModuleType, stream: Any) -> Iterator[None]:
    """Act as `with stream:`, which by itself forgets a stream that the user set with `use()`."""
    users = cupy.cuda.get_current_stream()
    try:
        with stream:
            yield
    finally:
        users.use()
