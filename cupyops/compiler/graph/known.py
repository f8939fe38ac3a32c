"""The leaves that hold a model's arrays, and how those reach the device and the type of a call."""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from math import prod
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.graph.node import Leaf, Node
from cupyops.runtime import arrays as interchange
from cupyops.runtime.aliases import Array
from cupyops.runtime.gpu import Gpu, namespace, working_on

ALIGNMENT = 16  # bytes. Generated kernels rely on it for their wide loads and stores.

_MOST_ON_HOST = 4096  # elements, for which NumPy is done long before CuPy has compiled its kernels


class Known(Leaf):
    """An array that a graph brings along. It follows the arrays of its `sources`, and keeps a copy
    for each device and type until one of them changes."""

    definition: Node | None = None  # a graph on other leaves, through which its gradient passes

    def __init__(self, name: str, shape: Shape, dtype: str = "") -> None:
        super().__init__((), shape, name, dtype)
        self.streams: set[int] = set()  # on which its memory was allocated
        self._kept: dict[Hashable, Any] = {}
        self._outdated: dict[Hashable, Array] = {}  # copies whose memory the next ones take over
        self._changes: list[int] = []
        self._versions: list[int] = []

    @property
    def sources(self) -> tuple["Given", ...]:
        raise NotImplementedError

    def _compute(self, device: Gpu | None, dtype: str) -> Array:
        raise NotImplementedError

    @property
    def device(self) -> Gpu | None:
        return first_gpu(source.home for source in self.sources)

    @property
    def on_host(self) -> bool:  # type: ignore[override]
        return not self.device

    @property
    def is_shared(self) -> bool:  # type: ignore[override]
        """Whether it is one array for a whole batch."""
        return all(source.array.ndim == len(source.shape) for source in self.sources)

    @property
    def is_live(self) -> bool:
        """Whether it changes in place, so that nothing on the host may depend on its value."""
        return any(source.is_overwritten for source in self.sources)

    @property
    def array(self) -> Array:
        """The present value, where the sources are."""
        return self.on(self.device, self.dtype or "float64")

    @property
    def host_array(self) -> np.ndarray:
        """The present value, on the host. This waits for a GPU."""
        return self.device.to_host(self.array) if self.device else self.array  # type: ignore[no-any-return]

    @property
    def extremes(self) -> tuple[float, float]:
        """The lowest and the highest number. Both are NaN if any is."""

        def find() -> tuple[float, float]:
            with working_on(self.device):
                return float(self.array.min()), float(self.array.max())

        return self._keep("extremes", find)  # type: ignore[no-any-return]

    def on(self, device: Gpu | None, dtype: str) -> Array:
        """Return the array dense, on a device and in a type.

        The first call for a GPU waits, so that any stream may then read it.
        """

        def make() -> Array:
            for source in self.sources:
                check_reaches(source.name, source.home, device)
            with working_on(device):
                array = dense(self._compute(device, dtype), device, dtype)
            if device and (earlier := self._outdated.pop((device, dtype), None)) is not None:
                if device.address(earlier) != device.address(array):
                    device.write(earlier, array)
                return earlier
            if device:
                self.streams.add(device.stream())
                device.wait()
            return array

        return self._keep((device, dtype), make)

    def cpu(self, dtype: str, *inputs: Array) -> Array:
        return self.on(None, self.dtype or dtype)

    def _keep(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if (changes := changes_of(self.sources)) != self._changes:
            is_in_place = (versions := versions_of(self.sources)) == self._versions
            self._outdated = self._outdated | self._kept if is_in_place else {}
            self._kept, self._changes, self._versions = {}, changes, versions
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]


class Lazy(NamedTuple):
    """A user's array that is not in memory. `load` returns it for a leaf, in this shape."""

    original: Array
    shape: Shape
    load: Callable[[], Array]


class Given(Known):
    """A leaf that owns an array.

    A replacement with one more axis is a batch of them.

    A `Lazy` one is loaded by whatever first asks for its numbers or its device.
    """

    def __init__(self, name: str, array: Array) -> None:
        super().__init__(name, array.shape)
        self.version = self.changes = 0  # the replacements, and those with the overwrites
        self.is_overwritten = False
        self.replace(array)

    def replace(self, array: Array) -> None:
        self.lazy, self._kept = array if isinstance(array, Lazy) else None, {}
        if self.lazy:
            vars(self).pop("_array", None)
            vars(self).pop("home", None)
        else:
            self._array, self.home = array, self._home_of(array)
        self.version += 1
        self.changes += 1

    @cached_property
    def _array(self) -> Array:
        assert self.lazy
        return self.lazy.load()

    @cached_property
    def home(self) -> Gpu | None:
        return self._home_of(self._array)

    def _home_of(self, array: Array) -> Gpu | None:
        if home := interchange.device_of(array):
            self.streams.add(home.stream())
        return home

    def go_live(self, array: Array) -> None:
        """Take a dense array, which from now on is overwritten and not replaced."""
        self.replace(array)
        self.is_overwritten = True

    def overwrite(self, array: Array) -> None:
        """Copy in an array like its own. All that follows it keeps its address, and nothing waits,
        so only one stream may use them."""
        if self.home:
            self.home.write(self._array, array)
        else:
            self._array[...] = array
        self.changes += 1

    @property
    def sources(self) -> tuple["Given", ...]:
        return (self,)

    @property
    def array(self) -> Array:
        return self._array

    def _compute(self, device: Gpu | None, dtype: str) -> Array:
        return self._array


class Derived(Known):
    """What `function(device, dtype)` works out from other arrays, such as a kernel's spectrum."""

    def __init__(
        self,
        name: str,
        shape: Shape,
        function: Callable[[Gpu | None, str], Array],
        operands: Iterable[Known],
        dtype: str = "",
    ) -> None:
        super().__init__(name, shape, dtype)
        self._function, self._sources = function, sources_of(operands)

    @property
    def sources(self) -> tuple[Given, ...]:
        return self._sources

    def _compute(self, device: Gpu | None, dtype: str) -> Array:
        return self._function(device, dtype)


def table(
    name: str,
    shape: Shape,
    function: Callable[[ModuleType, Array], Array],
    operand: Known,
    dtype: str = "",
    definition: Node | None = None,
) -> Derived:
    """Return the leaf for `function(xp, array)`, of the operand in float64. A small one is worked
    out where the operand is, and any other where it is needed."""

    def compute(device: Gpu | None, dtype: str) -> Array:
        place = device if max(operand.size, prod(shape)) > _MOST_ON_HOST else operand.device
        array, xp = dense(operand.array, place, operand.dtype or "float64"), namespace(place)
        return for_each_item(lambda each: function(xp, each), operand, array)

    leaf = Derived(name, shape, compute, [operand], dtype)
    leaf.definition = definition
    return leaf


def for_each_item(function: Callable[[Array], Array], leaf: Known, array: Array) -> Array:
    """Apply a function to a leaf's array, or to each one of a batch."""
    if leaf.is_shared:
        return function(array)
    return np.stack([function(array[i, ...]) for i in range(len(array))])


def fixed(name: str, array: np.ndarray, dtype: str = "", follows: Iterable[Known] = ()) -> Derived:
    """Return the leaf for an array of the host's that never changes. It counts as lying wherever
    the arrays that it `follows` do."""
    return Derived(name, array.shape, lambda device, dtype: array, follows, dtype)


def sources_of(nodes: Iterable[object]) -> tuple[Given, ...]:
    """Return the arrays that the `Known` ones among these nodes follow."""
    return tuple({s: None for node in nodes if isinstance(node, Known) for s in node.sources})


def versions_of(sources: Iterable[Given]) -> list[int]:
    return [source.version for source in sources]


def changes_of(sources: Iterable[Given]) -> list[int]:
    return [source.changes for source in sources]


def first_gpu(devices: Iterable[Gpu | None]) -> Gpu | None:
    return next(filter(None, devices), None)


def check_reaches(
    name: str, source: Gpu | None, target: Gpu | None, user: str = "the array that it is used with"
) -> None:
    """Refuse an array on one GPU for use elsewhere.

    Host data may go to any GPU, but GPU data stays where it is.
    """
    if source not in (None, target):
        raise interchange.mixed_devices((name, user), (source, target))


def is_dense(array: Array, device: Gpu, dtype: str) -> bool:
    """Return whether a generated kernel can work on the array in place."""
    return (
        interchange.device_of(array) is device
        and array.dtype == dtype
        and array.flags.c_contiguous
        and device.address(array) % ALIGNMENT == 0
    )


def dense(array: Array, device: Gpu | None, dtype: str) -> Array:
    """Return the array on a device, in a type and in C order, copying only if needed."""
    if device is None:
        return np.asarray(array, dtype, order="C")
    return array if is_dense(array, device, dtype) else device.put(array, dtype)
