// Non-local means: a pixel of the search window weighs exp(-d), where d is the mean squared
// difference between its patch and the centre's. The input has margins that hold every patch.
//
// A warp owns a strip of ROWS rows, with a column for each lane. For one offset, a lane sums the
// differences down its column, and takes its neighbours' sums by shuffles, so the outermost lanes
// store nothing. The shifted column slides down through registers, so an offset costs one new
// pixel. Bound by instruction issue.
//
// Compile-time: Real, CHANNELS, PATCH (its side), SEARCH (the window's), ROWS.
#include "common/pixel.cuh"

constexpr int REACH = PATCH / 2;
constexpr int SHIFT = SEARCH / 2;
constexpr int OWNED = WARP - 2 * REACH;  // columns of a warp
constexpr int HELD = ROWS + 2 * REACH;   // pixels of a lane
constexpr int UNROLLED = CHANNELS * HELD <= 48 ? 11 : 1;

struct Strips {
  int64 count;
  int rows, columns;  // of the result
  int down, across;   // strips in an image
};

struct Pixel {
  Real channels[CHANNELS];
};

__device__ __forceinline__ float power(float v) {
  return power_of_two(v);
}

__device__ __forceinline__ double power(double v) {
  return exp2(v);
}

struct Means {
  Pixel sums[ROWS] = {};
  Real weights[ROWS] = {};

  // Adds one offset's pixels. Every lane must call it.
  __device__ __forceinline__ void add(const Pixel (&own)[HELD], const Pixel (&shifted)[HELD]) {
    constexpr Real RATE = -1.4426950408889634 / (PATCH * PATCH * CHANNELS);
    Real squares[HELD] = {};
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) {
        const Real difference = own[i].channels[c] - shifted[i].channels[c];
        squares[i] += difference * difference;
      }
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      Real column = squares[i];
#pragma unroll
      for (int k = 1; k < PATCH; ++k)
        column += squares[i + k];
      Real distance = column;
#pragma unroll
      for (int k = 1; k <= REACH; ++k) {
        distance += __shfl_up_sync(0xffffffff, column, k);
        distance += __shfl_down_sync(0xffffffff, column, k);
      }
      const Real weight = power(RATE * distance);
      weights[i] += weight;
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c)
        sums[i].channels[c] += weight * shifted[i + REACH].channels[c];
    }
  }
};

extern "C" __global__ void __launch_bounds__(128)
    nlm(const Strips p, const Pixel* __restrict__ in, Pixel* __restrict__ out) {
  const int64 strip = (int64(blockIdx.x) * blockDim.x + threadIdx.x) / WARP;
  if (strip >= p.count) return;
  const int64 image = strip / p.across / p.down;
  const int lane = threadIdx.x % WARP;
  const int top = strip / p.across % p.down * ROWS;
  const int column = strip % p.across * OWNED + lane - REACH;

  // What lies past the input's end belongs to no pixel that is stored, so its last one stands in.
  const int height = p.rows + 2 * (REACH + SHIFT), width = p.columns + 2 * (REACH + SHIFT);
  in += (image * height + top) * width + min(column + REACH, width - SEARCH);
  const auto read = [&](int i, int j) { return in[int64(min(i, height - 1 - top)) * width + j]; };

  Pixel own[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i)
    own[i] = read(i + SHIFT, SHIFT);
  Means means;
#pragma unroll 1
  for (int j = 0; j < SEARCH; ++j) {
    Pixel shifted[HELD];
#pragma unroll
    for (int i = 1; i < HELD; ++i)
      shifted[i] = read(i - 1, j);
#pragma unroll UNROLLED
    for (int offset = 0; offset < SEARCH; ++offset) {
#pragma unroll
      for (int i = 1; i < HELD; ++i)
        shifted[i - 1] = shifted[i];
      shifted[HELD - 1] = read(offset + HELD - 1, j);
      means.add(own, shifted);
    }
  }

  if (lane < REACH || lane >= WARP - REACH || column >= p.columns) return;
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    if (top + i >= p.rows) return;
    Pixel& result = out[(image * p.rows + top + i) * p.columns + column];
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c)
      result.channels[c] = means.sums[i].channels[c] / means.weights[i];
  }
}
