"""Names for what a type checker cannot follow, since CuPy and the frameworks are optional."""

from collections.abc import Callable
from typing import Any, TypeAlias

# A NumPy or a CuPy array.
Array: TypeAlias = Any

# What a user may pass for an array: one of any library, a PIL image, or nested lists of numbers.
ArrayLike: TypeAlias = Any

# An array of the front end that is calling, which may also be a tensor, a tracer or a Dask array.
FrontArray: TypeAlias = Any

# A `PIL.Image.Image`.
Picture: TypeAlias = Any

# The options of one operator, in that operator's own `NamedTuple`.
AnyOptions: TypeAlias = Any

# An operator's public function in the array API, such as `cupyops.ssim`.
PublicFunction: TypeAlias = Callable[..., Any]
