// Resampling in which an output has few taps: nearest, plain interpolation that shrinks, and the
// transposes in which few windows overlap. It touches only the pixels that have a weight.
//
// A thread owns one cell, which is a column of one channel of one slice, for a block's rows. Cells
// follow each other as the output's memory does, so stores coalesce for planes of any width and for
// any number of channels. A thread finds its own weights, and the block's first threads those of
// the rows. Bound by memory bandwidth.
//
// Compile-time: Pixel (the stored type; any integer of its size, if pixels are only moved), Index
// (int32 unless an array's extent needs more), AXES (the spatial ones; a signal's rows are
// signals), TAPS (along each axis), ACROSS_FIRST (the order of the filters), and what the headers
// list.
#include "common/divisor.cuh"
#include "resize/resample_axis.cuh"

constexpr bool MOVES = MODE > AREA && !TRANSPOSED;
constexpr int DOWN = AXES >= 2 ? TAPS : 1;
constexpr int DEEP = AXES == 3 ? TAPS : 1;
constexpr int UNROLL = TAPS * DOWN * DEEP <= 2 ? 8 : TAPS * DOWN * DEEP <= 4 ? 4 : 1;

// A cell's indices, innermost first. Channels are the lanes if they are adjacent in memory.
enum { LANE, COLUMN, SLICE, PLANE, IMAGE, INDICES };

struct Gather {
  Axis depth, rows, columns;
  Index source[INDICES], target[INDICES];  // strides
  Index source_row, target_row;
  Index cells;
  Divisor extents[INDICES - 1];
  Divisor cell_blocks;
  int32 height;  // of the output
  int32 block_rows;
};

// The value, or 0 if its weight is skipped. Given a branch, the compiler would make a loop of its
// own for such threads, and each warp would store its sectors in two halves.
template <typename T>
__device__ __forceinline__ T unless_skipped(T weight, T v) {
  if constexpr (FIXED_POINT) {
    return v;
  } else {
    return unless_zero(weight, v);
  }
}

// What one output reads along one axis.
template <int COUNT>
struct alignas(COUNT > 1 ? 16 : 8) Taps {
  Index offsets[COUNT];
  Real weights[COUNT];

  __device__ __forceinline__ Taps(const Axis& axis, bool present, int output, Index stride) {
    const bool resizes = present && (axis.length != axis.resized || axis.step != 1);
    Range inputs = {output, output + 1};
    Window window;
    if (resizes && TRANSPOSED) {
      inputs = axis.inputs(output);
      // Beyond one tap the mode is a nearest one, whose weights need no window.
      window = axis.window(min(inputs.first, axis.resized - 1));
      if (inputs.first == axis.resized) inputs = {inputs.first - 1, inputs.first - 1};
    } else if (resizes) {
      window = axis.window(output + axis.first_output);
      inputs = {window.first - axis.first_input, window.end - axis.first_input};
    }
#pragma unroll
    for (int k = 0; k < COUNT; ++k) {
      const bool exists = inputs.first + k < inputs.end;
      const int sample = TRANSPOSED ? output : window.first + k;
      offsets[k] = (exists ? inputs.first + k : inputs.first) * stride;
      weights[k] = stored_weight(!exists ? 0 : resizes ? axis.weight(window, sample) : 1);
    }
  }

  // The weighted sum of `value(k)` over the taps.
  template <typename Value>
  __device__ __forceinline__ Real sum(const Value& value) const {
    Real total = EMPTY_SUM;
#pragma unroll
    for (int k = 0; k < COUNT; ++k) {
      total += weights[k] * unless_skipped(weights[k], value(k));
    }
    return finished(total);
  }
};

extern "C" __global__ void __launch_bounds__(256)
    gather(const Gather p, const Pixel* __restrict__ source, Pixel* __restrict__ target) {
  int32 band = blockIdx.x;
  const Index cell = Index(p.cell_blocks.take(band)) * blockDim.x + threadIdx.x;
  const int top = band * p.block_rows, count = min(p.block_rows, p.height - top);
  Taps<DOWN>* rows = &shared_memory<Taps<DOWN>>();
  if (threadIdx.x < count)
    rows[threadIdx.x] = {p.rows, AXES >= 2, top + int(threadIdx.x), p.source_row};

  Index at[INDICES];
  at[IMAGE] = min(cell, Index(p.cells - 1));
#pragma unroll
  for (int k = 0; k < IMAGE; ++k) {
    at[k] = p.extents[k].take(at[IMAGE]);
  }
  Index from = 0, to = top * p.target_row;
#pragma unroll
  for (int k = 0; k < INDICES; ++k) {
    if (k != COLUMN && k != SLICE) from += at[k] * p.source[k];
    to += at[k] * p.target[k];
  }
  const Taps<TAPS> across(p.columns, true, at[COLUMN], p.source[COLUMN]);
  const Taps<DEEP> deep(p.depth, AXES == 3, at[SLICE], p.source[SLICE]);
  __syncthreads();
  if (cell >= p.cells) return;

#pragma unroll(UNROLL)
  for (int r = 0; r < count; ++r) {
    const Taps<DOWN> down = rows[r];
    const auto pixel = [&](int z, int y, int x) {
      return source[Index(from + deep.offsets[z] + across.offsets[x]) + down.offsets[y]];
    };
    const auto in_slice = [&](int z) {
      if constexpr (AXES == 1) return across.sum([&](int x) { return Real(pixel(z, 0, x)); });
      const auto row = [&](int y) {
        return across.sum([&](int x) { return Real(pixel(z, y, x)); });
      };
      const auto column = [&](int x) {
        return down.sum([&](int y) { return Real(pixel(z, y, x)); });
      };
      return ACROSS_FIRST ? down.sum(row) : across.sum(column);
    };
    Pixel& out = target[to + r * p.target_row];
    if constexpr (MOVES) {
      out = pixel(0, 0, 0);
    } else {
      out = rounded<Pixel>(AXES == 3 ? deep.sum(in_slice) : in_slice(0));
    }
  }
}
