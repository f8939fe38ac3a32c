// How a block writes one part of a table of weights (resample_table.cuh).
//
// A team of lanes takes each new sample that the part needs, sums the weights in its window, and
// puts each in its place. So a transposed table costs no more than a plain one.
//
// Compile-time: what the headers list.
#ifndef CUPYOPS_RESAMPLE_WRITER_CUH
#define CUPYOPS_RESAMPLE_WRITER_CUH

#include "common/reduce.cuh"
#include "resize/resample_axis.cuh"
#include "resize/resample_table.cuh"

constexpr int KEPT = 4;  // the weights that a lane keeps in registers, to compute them only once

// The lanes for each window, as a power of two: enough to keep all its weights, up to a warp.
__device__ __forceinline__ int team_shift(const Axis& axis) {
  const float window = MODE == AREA ? axis.step + 1 : 2 * axis.support;
  return 32 - __clz(int(fmin(window * (0.999f / KEPT), WARP - 0.5f)));
}

// The sum of every `step`-th weight in a window, from old sample `first` on.
__device__ __forceinline__ double sum_weights(const Axis& axis, const Window& w, int first,
                                              int step) {
  double sum = 0;
#pragma unroll(FIXED_POINT ? 4 : 1)
  for (int j = first; j < w.end; j += step) {
    sum += axis.weight(w, j);
  }
  return sum;
}

// The three steps are taken in order by every thread of the block, with a barrier after each.
template <bool OF_ROWS>
struct Writer {
  const Axis& axis;
  const Table& table;
  Part part;
  int index;  // of the part, among the axis's

  __device__ __forceinline__ Range outputs() const {
    const int left = index * table.part_width;
    return {left, min(left + table.part_width, table.outputs)};
  }

  __device__ __forceinline__ void clear() const {
    const int count = OF_ROWS ? table.depth * (ROWS / 4) : outputs().end - outputs().first;
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
#pragma unroll 1
      for (int quad = 0; quad < (OF_ROWS ? 1 : table.depth); ++quad) {
        part.weights[int64(quad) * table.pitch + i] = {};
      }
    }
    if (threadIdx.x == 0) *part.span = {0, 0, 1};
  }

  // The rows go to the block's last threads, which have the fewest columns.
  __device__ __forceinline__ void find_inputs() const {
    const auto [left, right] = outputs();
    const int first = OF_ROWS ? blockDim.x - 1 - threadIdx.x : threadIdx.x;
#pragma unroll 1
    for (int i = first; i < right - left; i += blockDim.x) {
      Range inputs = axis.inputs(left + i);
      if (!OF_ROWS) {
        if (TRANSPOSED) inputs.first = min(inputs.first, axis.resized - 1);
        if (TRANSPOSED) inputs.end = max(inputs.end, inputs.first + 1);
        part.firsts[i] = inputs.first;
        atomicMax(&part.span->taps, inputs.end - inputs.first);
      }
      if (i == 0) part.span->first = inputs.first;
      if (left + i == right - 1) part.span->end = inputs.end;
    }
  }

  // `totals` has each window's sum of weights, or is null.
  __device__ __forceinline__ void write(const double* totals) const {
    const Span span = *part.span;
    const Range mine = outputs();
    const Range samples = TRANSPOSED ? Range{span.first, span.end} : mine;
    const int shift = team_shift(axis), team = 1 << shift;
    const int thread = OF_ROWS ? blockDim.x - 1 - threadIdx.x : threadIdx.x;
#pragma unroll 1
    for (int base = samples.first + (thread / WARP * WARP >> shift); base < samples.end;
         base += blockDim.x >> shift) {
      const int wanted = base + (thread % WARP >> shift), i = min(wanted, samples.end - 1);
      const Window w = axis.window(i + axis.first_output);
      const int first = w.first + (thread & (team - 1)), rest = first + KEPT * team;
      double kept[KEPT], total = 0;
#pragma unroll
      for (int k = 0; k < KEPT; ++k) {
        const double weight = axis.weight(w, min(first + k * team, w.end - 1));
        total += kept[k] = first + k * team < w.end ? weight : 0;
      }
      if (!NORMALISES || totals) {
        total = NORMALISES ? totals[i] : 1;
      } else if (FIXED_POINT) {
        total = sum_weights(axis, w, w.first, 1);  // one after another, as Pillow adds them
      } else {
        total = team_sum(total + sum_weights(axis, w, rest, team), team);
      }
      if (wanted != i) continue;

      const Range within = TRANSPOSED ? Range{mine.first, min(w.end, mine.end)} : Range(w);
      const double divisor = total == 0 ? 1 : total, inverse = 1 / divisor;
      const auto put = [&](int j, double weight) {
        const int output = (TRANSPOSED ? j : i) - mine.first;
        const int input = TRANSPOSED ? i : j - axis.first_input;
        entry(span, output, input) =
            stored_weight(FIXED_POINT ? weight / divisor : weight * inverse);
      };
#pragma unroll
      for (int k = 0; k < KEPT; ++k) {
        const int j = first + k * team;
        if (within.first <= j && j < within.end) put(j, kept[k]);
      }
#pragma unroll 1
      for (int j = max(w.first + KEPT * team, within.first) + (thread & (team - 1)); j < within.end;
           j += team) {
        put(j, axis.weight(w, j));
      }
    }
  }

  __device__ __forceinline__ Real& entry(const Span& span, int output, int input) const {
    if (OF_ROWS) {
      const int row = index % 2 ? span.end - 1 - input : input - span.first;
      return part.weights[row * (ROWS / 4) + (output >> 2)].v[output & 3];
    }
    const int tap = input - span.start_of(part.firsts[output]);
    return part.weights[int64(tap >> 2) * table.pitch + output].v[tap & 3];
  }
};

#endif
