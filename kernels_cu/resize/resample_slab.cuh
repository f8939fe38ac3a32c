// A block's part of an array that is resampled: rows of cells, which run over columns and, fastest,
// over lanes. The lanes are channels that are adjacent in memory.
//
// Compile-time: Real, Index (int32 unless an array's extent needs more), ROWS.
#ifndef CUPYOPS_RESAMPLE_SLAB_CUH
#define CUPYOPS_RESAMPLE_SLAB_CUH

#include "common/divisor.cuh"
#include "resize/resample_tile.cuh"

// In elements.
struct Strides {
  Index outer;
  Index inner;
  Index channel;
  Index row;
  Index column;
};

template <typename T>
struct Slab {
  T* corner;
  const Strides& strides;
  const Divisor& lanes;
  int channels;  // fewer than the lanes in the last slab

  __device__ __forceinline__ int column_of(int cell) const { return lanes.quotient(cell); }

  __device__ __forceinline__ int lane_of(int cell) const {
    return cell - column_of(cell) * lanes.value;
  }

  // A cell's place in the first row. A spare lane takes the last channel's.
  __device__ __forceinline__ T* top(int cell) const {
    const int lane = min(lane_of(cell), channels - 1);
    return corner + (column_of(cell) * strides.column + lane * strides.channel);
  }

  __device__ __forceinline__ T& at(T* top, int row) const {
    return *settled((T*)((char*)top + multiply_wide(row, strides.row * Index(sizeof(T)))));
  }

  // Stores the first `count` rows of a cell.
  __device__ __forceinline__ void store(int cell, const Rows& pixels, int count) const {
    if (lane_of(cell) >= channels) return;
    T* first = top(cell);
    if (count == ROWS) {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        at(first, r) = rounded<T>(pixels.v[r]);
      }
    } else {
#pragma unroll
      for (int r = 0; r < ROWS - 1; ++r) {
        if (r < count) at(first, min(r, count - 1)) = rounded<T>(pixels.v[r]);
      }
    }
  }
};

#endif
