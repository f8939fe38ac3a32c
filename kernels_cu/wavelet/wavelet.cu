// One level of an orthogonal wavelet transform with periodic borders, or of its inverse.
//
// Think of the bands as interleaved along each axis, low at even positions and high at odd ones.
// Then either direction is one filter for even results and one for odd ones: the pair at 2i takes
// the TAPS inputs from 2i - LEAD on. So the directions differ only in their taps and addresses.
//
// A block owns a tile of one channel. It filters the first axis as it loads, with a thread for RUN
// results down a column, then any middle axis in shared memory, and the last one as it stores. A
// single axis is the last. Bound by memory.
//
// Compile-time: Real, Index (within one item of the batch), INVERSE, AXES, TAPS, the tile's DEPTH,
// HEIGHT and WIDTH (which are 1 for absent axes, and otherwise even), RUN and THREADS.
#include "common/pixel.cuh"

constexpr int X = AXES - 1;
constexpr int HALO = TAPS - 2;

// Where half the taps is even, the signal's pairs start at odd indices: a position of the signal
// is its index plus SHIFT.
constexpr int SHIFT = 1 - TAPS / 2 % 2;
constexpr int LEAD = TAPS / 2 - 1 + (INVERSE ? SHIFT : -SHIFT);

constexpr int ROWS = AXES == 3 ? HEIGHT + HALO : HEIGHT, COLUMNS = WIDTH + HALO;

struct Strides {
  int64 item;
  Index along[AXES];
};

// `low` holds the band that is low on every axis, and `bands` all others in their places.
struct Level {
  Strides signal, low, bands;
  Index lengths[AXES];
  int32 channels;
  Real taps[2 * TAPS];
};

struct alignas(2 * sizeof(Real)) Pair {
  Real even, odd;
};

struct Shared {
  alignas(Pair) Real values[DEPTH][ROWS][COLUMNS];
};

struct Arrays {
  Real *signal, *low, *bands;
};

// The elements along the first axis, at some positions on the others.
template <bool OF_BANDS>
struct Column {
  Real* starts[2];  // for even and for odd positions
  Index strides[2];

  __device__ __forceinline__ Column(const Level& p, const Arrays& arrays, const Index (&at)[AXES]) {
    bool is_low = true;
    Index in_signal = 0, in_low = 0, in_bands = 0;
#pragma unroll
    for (int axis = 1; axis < AXES; ++axis) {
      is_low &= at[axis] % 2 == 0;
      in_signal += index_of(at[axis], p.lengths[axis]) * p.signal.along[axis];
      in_low += (at[axis] >> 1) * p.low.along[axis];
      in_bands += ((at[axis] >> 1) + (at[axis] & 1) * (p.lengths[axis] / 2)) * p.bands.along[axis];
    }
    starts[0] = !OF_BANDS ? arrays.signal + in_signal
                : is_low  ? arrays.low + in_low
                          : arrays.bands + in_bands;
    starts[1] = arrays.bands + (in_bands + p.lengths[0] / 2 * p.bands.along[0]);
    strides[0] = !OF_BANDS ? p.signal.along[0] : is_low ? p.low.along[0] : p.bands.along[0];
    strides[1] = p.bands.along[0];
  }

  static __device__ __forceinline__ Index index_of(Index position, Index length) {
    return (position < SHIFT ? length : position) - SHIFT;
  }

  __device__ __forceinline__ Real& at(Index position, bool is_odd, Index length) const {
    if (!OF_BANDS) return starts[0][index_of(position, length) * strides[0]];
    return (is_odd ? starts[1] : starts[0])[(position >> 1) * (is_odd ? strides[1] : strides[0])];
  }
};

// Positions lie outside only near the borders, and far outside only on short axes.
__device__ __forceinline__ Index wrapped(Index position, Index length) {
  if (0 <= position && position < length) return position;
  return (position % length + length) % length;
}

// Filters COUNT + HALO inputs, which `next(t)` gives in turn.
template <int COUNT, typename Next>
__device__ __forceinline__ void filter(const Level& p, Next next, Real (&results)[COUNT]) {
#pragma unroll
  for (int t = 0; t < COUNT + HALO; ++t) {
    const Real value = next(t);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int tap = t - i / 2 * 2;
      if (0 <= tap && tap < TAPS) results[i] = fma(p.taps[i % 2 * TAPS + tap], value, results[i]);
    }
  }
}

__device__ __forceinline__ void load(const Level& p, const Arrays& arrays,
                                     const Index (&corner)[AXES], Shared& shared) {
  constexpr int FIRST = AXES == 3 ? DEPTH : HEIGHT, PLANE = AXES == 3 ? ROWS * COLUMNS : COLUMNS;
#pragma unroll 1
  for (int task = threadIdx.x; task < FIRST / RUN * PLANE; task += THREADS) {
    const int first = task / PLANE * RUN, place = task % PLANE;
    Index at[AXES];
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      const int step = axis == X ? place % COLUMNS : axis ? place / COLUMNS : first;
      at[axis] = wrapped(corner[axis] + step - LEAD, p.lengths[axis]);
    }
    const Column<INVERSE> column(p, arrays, at);
    const auto next = [&](int t) {
      const Real value = column.at(at[0], AXES == 1 ? at[0] & 1 : t % 2, p.lengths[0]);
      at[0] = t % 2 && at[0] + 1 == p.lengths[0] ? 0 : at[0] + 1;
      return value;
    };
    Real results[RUN] = {};
    if constexpr (AXES == 1) {
      results[0] = next(0);
    } else {
      filter(p, next, results);
    }
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      (&shared.values[0][0][0])[(first + i) * PLANE + place] = results[i];
    }
  }
}

__device__ __forceinline__ void filter_rows(const Level& p, Shared& shared) {
#pragma unroll 1
  for (int task = threadIdx.x; task < DEPTH * COLUMNS; task += THREADS) {
    const int z = task / COLUMNS, x = task % COLUMNS;
    Real results[HEIGHT] = {};
    filter(p, [&](int t) { return shared.values[z][t][x]; }, results);
#pragma unroll
    for (int y = 0; y < HEIGHT; ++y) {
      shared.values[z][y][x] = results[y];
    }
  }
}

// A lane has one result in a row, so that a warp fills whole sectors in either direction. It takes
// two at a time down the first axis.
__device__ __forceinline__ void store(const Level& p, const Arrays& arrays,
                                      const Index (&corner)[AXES], const Shared& shared) {
  constexpr int GROUPS = THREADS / WIDTH, FIRST = AXES == 3 ? DEPTH : HEIGHT;
  const int x = threadIdx.x % WIDTH, group = threadIdx.x / WIDTH;
  Index at[AXES];
  at[X] = corner[X] + x;
  if (group >= GROUPS || at[X] >= p.lengths[X]) return;
  Real taps[TAPS];
#pragma unroll
  for (int t = 0; t < TAPS; ++t) {
    taps[t] = x % 2 ? p.taps[TAPS + t] : p.taps[t];
  }
  const auto filtered = [&](int z, int y) {
    const Pair* pairs = reinterpret_cast<const Pair*>(shared.values[z][y]) + x / 2;
    Real sum = 0;
#pragma unroll
    for (int t = 0; t < TAPS; t += 2) {
      const Pair pair = pairs[t / 2];
      sum = fma(taps[t + 1], pair.odd, fma(taps[t], pair.even, sum));
    }
    return sum;
  };
  if constexpr (AXES == 1) {
    if (!group) Column<!INVERSE>(p, arrays, at).at(at[0], x % 2, p.lengths[0]) = filtered(0, 0);
  } else {
    // The groups share out the rows of a volume, or the pairs of rows of an image.
#pragma unroll 1
    for (int y = AXES == 3 ? group : 0; y < (AXES == 3 ? HEIGHT : 1); y += GROUPS) {
      if (AXES == 3 && (at[1] = corner[1] + y) >= p.lengths[1]) return;
      const Column<!INVERSE> column(p, arrays, at);
#pragma unroll 2
      for (int i = AXES == 3 ? 0 : 2 * group; i < FIRST; i += AXES == 3 ? 2 : 2 * GROUPS) {
        if (corner[0] + i >= p.lengths[0]) break;
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          column.at(corner[0] + i + odd, odd, p.lengths[0]) =
              AXES == 3 ? filtered(i + odd, y) : filtered(0, i + odd);
        }
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    wavelet(const Level p, Real* signal, Real* low, Real* bands) {
  Shared& shared = shared_memory<Shared>();
  const int channel = blockIdx.x % p.channels;
  unsigned rest = blockIdx.x / p.channels;
  Index corner[AXES];
#pragma unroll
  for (int axis = X; axis >= 0; --axis) {
    const int side = axis == X ? WIDTH : axis == X - 1 ? HEIGHT : DEPTH;
    const unsigned tiles = (p.lengths[axis] - 1) / side + 1;
    corner[axis] = Index(rest % tiles) * side;
    rest /= tiles;
  }
  const Arrays arrays = {signal + rest * p.signal.item + channel, low + rest * p.low.item + channel,
                         bands + rest * p.bands.item + channel};
  load(p, arrays, corner, shared);
  __syncthreads();
  if constexpr (AXES == 3) {
    filter_rows(p, shared);
    __syncthreads();
  }
  store(p, arrays, corner, shared);
}
