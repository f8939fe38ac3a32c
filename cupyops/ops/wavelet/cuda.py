"""The wavelet transform's launches, one for each level; see kernels_cu/wavelet/wavelet.cu."""

from math import prod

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
    """The low bands between two levels take turns in two arrays."""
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
    return launches[:: -1 if options.is_inverse else 1]


def _corner(x: Spec, options: Options, level: int) -> Spec:
    lengths = [n >> level for n in x.shape[-1 - options.axes : -1]]
    return dense((*x.shape[: -1 - options.axes], *lengths, x.shape[-1]), x.dtype)


def _level(bands: Spec, signal: Spec, low: Spec, options: Options) -> Launch:
    axes, taps = options.axes, len(options.filters[0])
    *lengths, channels = signal.shape[-1 - axes :]
    tile = _tile(lengths, taps, item_size(signal.dtype))
    run = min(tile[0], _LONGEST_RUN) if axes > 1 else 1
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
        **of_type(signal.dtype, taps=(*_phases(options),)),
    )
    depth, height, width = (1, 1, *tile)[-3:]
    columns = prod(side + taps - 2 for side in tile[1:] or tile) * (
        tile[0] // run if axes > 1 else 1
    )
    threads = _threads(columns, width)
    sizes = {"TAPS": taps, "DEPTH": depth, "HEIGHT": height, "WIDTH": width, "RUN": run}
    kernel = Kernel.of(
        "wavelet",
        Real=signal.dtype,
        Index=index,
        INVERSE=options.is_inverse,
        AXES=axes,
        THREADS=threads,
        **sizes,
    )
    blocks = signal.size // prod(lengths) * prod(map(ceil_div, lengths, tile))
    return Launch(
        kernel, blocks, threads, _held(tile, taps) * item_size(signal.dtype), parameters, ()
    )


def _threads(columns: int, width: int) -> int:
    """Return enough for the first stage's columns in the fewest equal turns."""
    each_turn = ceil_div(columns, ceil_div(columns, _MOST_THREADS))
    return ceil_div(max(each_turn, width), WARP) * WARP


def _tile(lengths: list[int], taps: int, size: int) -> list[int]:
    """A narrow array gets a narrow tile. Then the longest side is halved until the tile fits."""
    tile = [*_TILES[len(lengths)]]
    tile[-1] = tile[-1] if lengths[-1] > 2 * WARP else WARP
    while _held(tile, taps) * size > _MOST_SHARED_BYTES:
        tile[0 if tile[0] > 2 else tile.index(max(tile))] //= 2
    return tile


def _held(tile: list[int], taps: int) -> int:
    """Return the numbers in shared memory. The first of several axes needs no halo there."""
    return (tile[0] if tile[1:] else 1) * prod(side + taps - 2 for side in tile[1:] or tile)


def _phases(options: Options) -> list[float]:
    """Return the taps of the even results, and then those of the odd ones."""
    taps = len(options.filters[0])
    if not options.is_inverse:
        return [tap for each in options.filters for tap in each[::-1]]
    return [options.filters[t % 2][t // 2 * 2 + 1 - odd] for odd in (0, 1) for t in range(taps)]
