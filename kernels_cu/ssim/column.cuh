// A thread's column of an array: the line along which it marches, ROWS elements a step.
//
// Compile-time: Real, RowStride (int32 unless a stride needs more), ROWS, and what the header
// lists.
#ifndef CUPYOPS_COLUMN_CUH
#define CUPYOPS_COLUMN_CUH

#include "ssim/luma.cuh"

// In elements.
struct Strides {
  int64 start;
  int64 image;
  int64 channel;
  int64 slice;
  int64 row;
  int64 column;

  __device__ __forceinline__ int64 at(int64 n, int64 c, int z, int y, int x) const {
    return start + n * image + c * channel + z * slice + y * row + x * column;
  }
};

// The indices of a column that have their outputs from one march: [first_row, end_row).
struct Band {
  int first_row;
  int end_row;

  __device__ __forceinline__ bool holds(int row) const { return first_row <= row && row < end_row; }
  __device__ __forceinline__ int nearest(int row) const {
    return min(max(row, first_row), end_row - 1);
  }
};

// The index that i reads when an axis of n samples is mirrored without repeating its edges.
__device__ __noinline__ int mirror(int i, int n) {
  if (n == 1) return 0;
  const int period = 2 * (n - 1);
  const int phase = (i < 0 ? -i : i) % period;
  return phase < n ? phase : period - phase;
}

__device__ __forceinline__ bool within(int i, int n, int border = 0) {
  return border <= i && i < n - border;
}

template <typename T>
struct Column {
  T* top;
  RowStride stride;  // in bytes

  __device__ __forceinline__ Column(T* top, int64 step)
      : top(top), stride(RowStride(step * int64(sizeof(T)))) {}

  __device__ __forceinline__ T& operator[](int row) const {
    return *(T*)((char*)top + multiply_wide(row, stride));
  }
};

// Stores those of ROWS rows that belong to the band.
template <typename T, typename Value>
__device__ __forceinline__ void store(const Column<T>& column, int first, const Band& band,
                                      const Value (&values)[ROWS]) {
  if (first >= band.first_row && first + ROWS <= band.end_row) {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      column[first + r] = T(values[r]);
    }
  } else {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const int row = band.nearest(first + r);
      if (row == first + r) column[row] = T(values[r]);
    }
  }
}

// Stores those rows of an image's gradient, given them for what was scored. With LUMA, `column` is
// that of red, and the other colours lie `channel` elements apart.
template <typename T>
__device__ __forceinline__ void store_colours(Column<T> column, int64 channel, int first,
                                              const Band& band, const Real (&values)[ROWS]) {
#pragma unroll
  for (int colour = 0; colour < COLOURS; ++colour) {
    Real parts[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      parts[r] = LUMA ? colour_weight(colour) * values[r] : values[r];
    }
    store(column, first, band, parts);
    column.top += channel;
  }
}

#endif
