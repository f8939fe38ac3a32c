"""The version of what a pickle or a copy holds. docs/storage.md describes each format."""

from collections.abc import Container, Mapping
from typing import Any

FORMAT = 2
KEY = "cupyops_format"


def state(owner: object, own: Container[str], **fields: Any) -> dict[str, Any]:
    """Return an object's state. Attributes that are not in `own` are the user's, and are kept."""
    attributes = {name: value for name, value in vars(owner).items() if name not in own}
    return {KEY: FORMAT, **fields, "attributes": attributes}


def version(stored: Mapping[str, Any]) -> int:
    """Return a state's format, which is 1 if it names none. A later one is refused."""
    number: int = stored.get(KEY, 1)
    if number > FORMAT:
        raise ValueError(
            f"This was stored in format {number}, but this release of cupyops reads only up to "
            f"format {FORMAT}. Upgrade cupyops."
        )
    return number
