// The projection of each line of an array onto the simplex: max(z - level, 0), with a sum of 1.
//
// The level is found by Michelot's method: share the excess over 1 among the elements above the
// last level, until no more drop out. That takes a few passes over the line, which mostly stays in
// the cache. A thread owns a line, or with SHARED a block does. Bound by those reads.
//
// Compile-time: Real, SHARED.
#include "common/block_total.cuh"

struct Lines {
  int64 count;
  int64 length;
  int64 stride;  // between the elements of one
};

// The sum over the owners of a line, in each of them.
__device__ __forceinline__ double line_total(double v) {
  return SHARED ? block_total(v) : v;
}

extern "C" __global__ void simplex(const Lines p, const Real* __restrict__ in,
                                   Real* __restrict__ out) {
  const int64 line = SHARED ? blockIdx.x : int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (line >= p.count) return;
  const int64 start = line / p.stride * p.length * p.stride + line % p.stride;
  const int first = SHARED ? threadIdx.x : 0, step = SHARED ? blockDim.x : 1;

  // The level is `mean - share`. Held apart, they keep a small share's digits beside a large mean.
  double mean = 0, share = 0, count = p.length + 1;
  for (bool takes_all = true;; takes_all = false) {
    double sum = 0, above = 0;
    for (int64 i = first; i < p.length; i += step) {
      const double z = in[start + i * p.stride];
      if (takes_all || z - mean + share > 0) {
        sum += z;
        above += 1;
      }
    }
    sum = line_total(sum);
    above = line_total(above);
    if (above == 0 || above >= count) break;
    count = above;
    mean = sum / count;
    share = 1 / count;
  }
  for (int64 i = first; i < p.length; i += step) {
    const double z = in[start + i * p.stride] - mean + share;
    out[start + i * p.stride] = z < 0 ? 0 : z;
  }
}
