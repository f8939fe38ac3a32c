"""The wavelet transform's launches, one for each level; see kernels_cu/wavelet/wavelet.cu."""

from math import prod
from typing import NamedTuple

from cupyops.ops.wavelet.filters import Options
from cupyops.runtime.kernel import WARP, Kernel, Launch, Limits, ceil_div
from cupyops.runtime.spec import Spec, dense, item_size
from cupyops.runtime.structs import Struct, of_type, struct

# A block's results, for one to three axes, if they fit its shared memory.
_TILES = {1: (256,), 2: (32, 128), 3: (8, 16, 32)}
_LONGEST_RUN = 16  # of a thread's results down a column
_MOST_THREADS = 384
_MOST_SHARED_BYTES = 64 * 1024


def scratch(x: Spec, options: Options) -> tuple[Spec, ...]:
    """Return the two arrays in which the low bands between levels take turns."""
    return tuple(_corner(x, options, level) for level in range(1, min(options.levels, 3)))


def forward(x: Spec, options: Options, limits: Limits) -> list[Launch]:
    """Return the launches on (input, result, *scratch)."""
    signal, bands = (1, 0) if options.is_inverse else (0, 1)
    # The array that holds each level's signal, which is the low band of the level before.
    slots = [signal, *[2 + level % 2 for level in range(options.levels - 1)], bands]
    specs = [*[_corner(x, options, level) for level in range(options.levels)], x]
    launches = [
        _level(x, specs[i], specs[i + 1], options)._replace(arrays=(slots[i], slots[i + 1], bands))
        for i in range(options.levels)
    ]
    return launches[::-1] if options.is_inverse else launches


def _corner(x: Spec, options: Options, level: int) -> Spec:
    lengths = [n >> level for n in x.shape[-1 - options.axes : -1]]
    return dense((*x.shape[: -1 - options.axes], *lengths, x.shape[-1]), x.dtype)


def _level(bands: Spec, signal: Spec, low: Spec, options: Options) -> Launch:
    axes, real = options.axes, signal.dtype
    *lengths, channels = signal.shape[-1 - axes :]
    tile = _Tile.fitting(lengths, len(options.filters[0]), item_size(real))
    index = "int32" if prod(bands.shape[-1 - axes :]) < 2**31 else "int64"

    def strides(spec: Spec) -> Struct:
        own = spec.shape[-1 - axes :]
        steps = tuple(prod(own[axis + 1 :]) for axis in range(axes))
        return struct(**of_type("int64", item=prod(own)), **of_type(index, along=steps))

    parameters = struct(
        signal=strides(signal),
        low=strides(low),
        bands=strides(bands),
        **of_type(index, lengths=(*lengths,)),
        **of_type("int32", channels=channels),
        **of_type(real, taps=(*_phases(options),)),
    )
    depth, height, width = (1, 1, *tile.sides)[-3:]
    sizes = {"DEPTH": depth, "HEIGHT": height, "WIDTH": width, "RUN": tile.run}
    sizes |= {"AXES": axes, "TAPS": tile.taps, "THREADS": tile.threads}
    kernel = Kernel.of("wavelet", Real=real, Index=index, INVERSE=options.is_inverse, **sizes)
    blocks = signal.size // prod(lengths) * prod(map(ceil_div, lengths, tile.sides))
    return Launch(kernel, blocks, tile.threads, tile.held * item_size(real), parameters, ())


class _Tile(NamedTuple):
    """A block's results, for a filter of so many taps."""

    sides: list[int]
    taps: int

    @staticmethod
    def fitting(lengths: list[int], taps: int, size: int) -> "_Tile":
        """Return a tile that fits the shared memory.

        A narrow array gets a narrow tile. It shrinks to fit, on its first axis first.
        """
        *outer, width = _TILES[len(lengths)]
        sides = [*outer, width if lengths[-1] > 2 * WARP else WARP]
        while _Tile(sides, taps).held * size > _MOST_SHARED_BYTES:
            sides[0 if sides[0] > 2 else sides.index(max(sides))] //= 2
        return _Tile(sides, taps)

    @property
    def held(self) -> int:
        """The numbers in shared memory. The first of several axes needs no halo there."""
        first, *others = self.sides
        halo = self.taps - 2
        return first * prod(side + halo for side in others) if others else first + halo

    @property
    def run(self) -> int:
        return min(self.sides[0], _LONGEST_RUN) if len(self.sides) > 1 else 1

    @property
    def threads(self) -> int:
        """The threads of a block: enough for all runs in the fewest equal turns, and for a row."""
        runs = self.held // self.run
        each_turn = ceil_div(runs, ceil_div(runs, _MOST_THREADS))
        return ceil_div(max(each_turn, self.sides[-1]), WARP) * WARP


def _phases(options: Options) -> list[float]:
    """Return the taps of the even results, and then those of the odd ones."""
    taps = len(options.filters[0])
    if not options.is_inverse:
        return [tap for each in options.filters for tap in each[::-1]]
    return [options.filters[t % 2][t // 2 * 2 + 1 - odd] for odd in (0, 1) for t in range(taps)]
