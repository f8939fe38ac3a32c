// The L1 distance between two arrays, for each of several groups of their elements: partial sums of
// |a - b|, or with BACKWARD the gradients, upstream * slope[group] * sign(a - b) and its negative.
// With SAVES, the forward pass leaves each sign in a byte, so the backward one reads neither array.
//
// A team of up to 32 lanes takes pieces of one line of a group, DEPTH elements a lane, so any
// strides and alignment are read alike. A large group has many teams, and a block may hold many
// small groups. Bound by memory bandwidth.
//
// Compile-time: A and B (the stored types), Real (the working type), MAX_AXES, DEPTH, BACKWARD,
// SAVES.
#include "common/pixel.cuh"
#include "common/reduce.cuh"

constexpr int ARRAYS = 3;  // a and b, or their gradients, and the signs

struct Axis {
  int64 size;
  int64 strides[ARRAYS];
};

struct Distance {
  Axis axes[MAX_AXES];  // the line first
  int64 group_strides[ARRAYS];
  int64 steps[ARRAYS];  // between the elements of a lane
  int64 groups;
  int64 groups_per_call;  // of a stack
  int64 teams;            // of a group
  int64 pieces;           // of a group
  int64 first_slope, slope_stride, upstream_stride;
  int rank;
  int lanes;
};

// A lane's share of a piece.
struct Share {
  int64 offsets[ARRAYS];  // of its first element
  int left;               // the elements of the piece from that one on

  __device__ Share(const Distance& p, int64 group, int64 piece) {
#pragma unroll
    for (int k = 0; k < ARRAYS; ++k) {
      offsets[k] = group * p.group_strides[k];
    }
#pragma unroll
    for (int axis = 1; axis < MAX_AXES; ++axis) {
      if (axis >= p.rank) break;
      const int64 above = piece / p.axes[axis].size;
      advance(p.axes[axis], piece - above * p.axes[axis].size);
      piece = above;
    }
    const int64 first = piece * (p.lanes * DEPTH) + (threadIdx.x & (p.lanes - 1));
    advance(p.axes[0], first);
    left = min(p.axes[0].size - first, int64(WARP * DEPTH));
  }

  __device__ void advance(const Axis& axis, int64 steps) {
#pragma unroll
    for (int k = 0; k < ARRAYS; ++k) {
      offsets[k] += steps * axis.strides[k];
    }
  }

  __device__ bool has(const Distance& p, int i) const { return i * p.lanes < left; }
};

// All the loads come before any is used, so that they overlap.
template <typename T>
__device__ __forceinline__ void load(const Distance& p, const Share& share, int array,
                                     const T* from, T (&values)[DEPTH]) {
  from += share.offsets[array];
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    if (share.has(p, i)) values[i] = *from;
    from = settled(from + p.steps[array]);
  }
}

template <typename T, typename Value>
__device__ __forceinline__ void store(const Distance& p, const Share& share, int array, T* to,
                                      const Value& value) {
  to += share.offsets[array];
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    if (share.has(p, i)) *to = T(value(i));
    to = settled(to + p.steps[array]);
  }
}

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
  const int64 team = int64(blockIdx.x) * (blockDim.x / p.lanes) + threadIdx.x / p.lanes;
  const int64 group = team / p.teams;
  const int64 end = group < p.groups ? p.pieces : 0;
  double sum = 0;
#pragma unroll 1
  for (int64 piece = team - group * p.teams; piece < end; piece += p.teams) {
    const Share share(p, group, piece);
    if constexpr (BACKWARD) {
      uint8 codes[DEPTH] = {};
      load(p, share, 2, signs, codes);
      const int64 call = p.upstream_stride ? group / p.groups_per_call : 0;
      const Real slope =
          upstream[call * p.upstream_stride] * slopes[p.first_slope + group * p.slope_stride];
      if (a) store(p, share, 0, a, [&](int i) { return slope * sign_of(codes[i]); });
      if (b) store(p, share, 1, b, [&](int i) { return -slope * sign_of(codes[i]); });
    } else {
      A from_a[DEPTH] = {};
      B from_b[DEPTH] = {};
      load(p, share, 0, a, from_a);
      load(p, share, 1, b, from_b);
      const auto difference = [&](int i) { return Real(from_a[i]) - Real(from_b[i]); };
      if constexpr (SAVES) store(p, share, 2, signs, [&](int i) { return code_of(difference(i)); });
      Real piece_sum = 0;
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        piece_sum += fabs(difference(i));
      }
      sum += piece_sum;
    }
  }
  if constexpr (!BACKWARD) {
    sum = team_sum(sum, p.lanes);
    if (end && (threadIdx.x & (p.lanes - 1)) == 0) partials[team] = sum;
  }
}
