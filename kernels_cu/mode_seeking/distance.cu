// The L1 distance between two arrays, for each of several groups of their elements: partial sums of
// |a - b|, or with BACKWARD the gradients, upstream * slope[group] * sign(a - b) and its negative.
// With SAVES, the forward pass leaves each sign in a byte, so the backward one reads neither array.
//
// The walk's three arrays are a and b, or their gradients, and the signs. Bound by memory
// bandwidth.
//
// Compile-time: A and B (the stored types), Real (the working type), BACKWARD, SAVES, and what the
// header lists.
#include "common/walk.cuh"

struct Distance {
  Walk walk;
  int64 groups_per_call;  // of a stack
  int64 first_slope, slope_stride, upstream_stride;
};

// A sign's code is 1 more than the sign, or 3 for NaN.
__device__ __forceinline__ uint8 code_of(Real v) {
  return 3 - (v == v) - (v <= 0) - (v < 0);
}

__device__ __forceinline__ Real sign_of(uint8 code) {
  const float sign = code - 1;
  return code == 3 ? __uint_as_float(0x7fffffff) : sign;
}

// With BACKWARD, a and b are the gradients, and either may be null.
extern "C" __global__ void distance(const Distance p, A* __restrict__ a, B* __restrict__ b,
                                    uint8* __restrict__ signs, double* partials,
                                    const Real* upstream, const Real* slopes) {
  const Team team(p.walk);
  const int64 group = team.group;
  double sum = 0;
#pragma unroll 1
  for (int64 piece = team.first; piece < team.end; piece += p.walk.teams) {
    const Share share(p.walk, group, piece);
    if constexpr (BACKWARD) {
      uint8 codes[DEPTH] = {};
      load(p.walk, share, 2, signs, codes);
      const int64 call = p.upstream_stride ? group / p.groups_per_call : 0;
      const Real slope =
          upstream[call * p.upstream_stride] * slopes[p.first_slope + group * p.slope_stride];
      if (a) store(p.walk, share, 0, a, [&](int i) { return slope * sign_of(codes[i]); });
      if (b) store(p.walk, share, 1, b, [&](int i) { return -slope * sign_of(codes[i]); });
    } else {
      A from_a[DEPTH] = {};
      B from_b[DEPTH] = {};
      load(p.walk, share, 0, a, from_a);
      load(p.walk, share, 1, b, from_b);
      const auto difference = [&](int i) { return Real(from_a[i]) - Real(from_b[i]); };
      if constexpr (SAVES)
        store(p.walk, share, 2, signs, [&](int i) { return code_of(difference(i)); });
      Real piece_sum = 0;
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        piece_sum += fabs(difference(i));
      }
      sum += piece_sum;
    }
  }
  if constexpr (!BACKWARD) team.store_sum(p.walk, sum, partials);
}
