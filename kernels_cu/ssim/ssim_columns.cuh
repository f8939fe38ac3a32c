// The column threads' part of SSIM: reading both images.
//
// Compile-time: X, Y, Mask, RADIUS_Y, RADIUS_X, REFLECT, ZEROES (whether the mask multiplies the
// images).
#ifndef CUPYOPS_SSIM_COLUMNS_CUH
#define CUPYOPS_SSIM_COLUMNS_CUH

#include "ssim/column.cuh"
#include "ssim/ssim_formula.cuh"

// How far an output pixel's inputs lie from it.
[[maybe_unused]] constexpr int REACH_Y = RADIUS_Y * (GRADIENTS ? 2 : 1);
[[maybe_unused]] constexpr int REACH_X = RADIUS_X * (GRADIENTS ? 2 : 1);

// A column of an image or, with LUMA, of its luma in the image's own units.
template <typename T>
struct Signal {
  Column<const T> column;
  int64 channel;  // from one colour to the next
  Real pedestal;  // the luma where all colours are 0

  __device__ __forceinline__ auto at(const T* pixel) const {
    if constexpr (LUMA) {
      Real sum = pedestal;
#pragma unroll
      for (int colour = 0; colour < COLOURS; ++colour) {
        sum = fma(colour_weight(colour), Real(pixel[colour * channel]), sum);
      }
      return sum;
    } else {
      return *pixel;
    }
  }

  __device__ __forceinline__ auto operator[](int row) const { return at(&column[row]); }
};

// A thread's column of both images. Loading rows and using them are apart, so that other work can
// hide the wait.
struct Inputs {
  Signal<X> x;
  Signal<Y> y;
  Column<const Mask> mask;
  int height;
  Real scale_x, scale_y;
  Real offset_x, offset_y;

  using ValueOfX = decltype(x[0]);
  using ValueOfY = decltype(y[0]);

  struct Rows {
    ValueOfX x[ROWS];
    ValueOfY y[ROWS];
    Mask mask[ROWS];
  };

  __device__ __forceinline__ bool crosses_edge(int first) const {
    return first < 0 || first + ROWS > height;
  }

  // The rows that those from `first` on are read from.
  __device__ __forceinline__ void find(int first, int (&sources)[ROWS]) const {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      sources[r] = min(unsigned(first + r), unsigned(height - 1));  // any row will do for padding
    }
    if (REFLECT && crosses_edge(first)) {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        sources[r] = mirror(first + r, height);
      }
    }
  }

  __device__ __forceinline__ void load(int first, Rows& rows) const {
    int sources[ROWS];
    find(first, sources);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      rows.x[r] = x[sources[r]];
      rows.y[r] = y[sources[r]];
      if (ZEROES) rows.mask[r] = mask[sources[r]];
    }
  }

  // s and d of the rows, once those are padded, scaled to a range of 1, and less their offsets.
  // Most rows need none of that.
  __device__ __forceinline__ void prepare(int first, const Rows& rows, Pair (&pixels)[ROWS]) const {
    Real a[ROWS], b[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      a[r] = ZEROES ? masked(rows.mask[r], Real(rows.x[r])) : Real(rows.x[r]);
      b[r] = ZEROES ? masked(rows.mask[r], Real(rows.y[r])) : Real(rows.y[r]);
    }
    const bool has_zeros = !REFLECT && crosses_edge(first);
    if (has_zeros || offset_x != 0 || offset_y != 0 || scale_x != 1 || scale_y != 1) {
      if (has_zeros) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
          if (!within(first + r, height)) a[r] = b[r] = 0;
        }
      }
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        a[r] = fma(a[r], scale_x, -offset_x);
        b[r] = fma(b[r], scale_y, -offset_y);
      }
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      pixels[r] = {a[r] + b[r], a[r] - b[r]};
    }
  }

  // The moments of zero padding, less the offsets.
  __device__ __forceinline__ Cell moments_of_padding() const {
    return moments_of({-offset_x - offset_y, offset_y - offset_x});
  }

  // d of the images themselves, with no offsets.
  __device__ __forceinline__ Real difference(Pair pixel) const {
    return pixel.d + (offset_x - offset_y);
  }
};

// A thread's column of a slice of a volume's moments, which are filtered along the depth already.
struct Slice {
  Column<const Cell> moments;
  bool is_padding;

  __device__ __forceinline__ void load(const Inputs& in, int first, Cell (&rows)[ROWS]) const {
    int sources[ROWS];
    in.find(first, sources);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      rows[r] = moments[sources[r]];
    }
  }

  // Puts the padding in.
  __device__ __forceinline__ void pad(const Inputs& in, int first, Cell (&rows)[ROWS]) const {
    if (REFLECT || !(is_padding || in.crosses_edge(first))) return;
    const Cell zeros = in.moments_of_padding();
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      if (is_padding || !within(first + r, in.height)) rows[r] = zeros;
    }
  }
};

// Each column's last pixels, kept in shared memory until their gradients are ready, REACH_Y rows
// on. It is a ring of HISTORY steps, and no thread touches another's column.
struct History {
  Pair pixels[HISTORY ? HISTORY : 1][ROWS][HISTORY ? THREADS : 1];

  __device__ __forceinline__ void keep(int slot, const Pair (&step)[ROWS]) {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      pixels[slot][r][threadIdx.x] = step[r];
    }
  }

  // The rows that lie REACH_Y above those kept in `slot`.
  __device__ __forceinline__ void recall(int slot, Pair (&step)[ROWS]) const {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const int steps_back = (REACH_Y - r + ROWS - 1) / ROWS;
      const int from = slot - steps_back + (slot < steps_back ? HISTORY : 0);
      step[r] = pixels[from][r + steps_back * ROWS - REACH_Y][threadIdx.x];
    }
  }
};

#endif
