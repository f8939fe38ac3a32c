// The L1 distance between two arrays, for each of several groups of their elements: partial sums of
// |a - b|, or with BACKWARD the gradients, upstream * slope[group] * sign(a - b) and its negative.
//
// A team of up to 32 lanes takes pieces of one line of a group, DEPTH elements a lane, so any
// strides and alignment are read alike. A large group has many teams, and a block may hold many
// small groups. Bound by memory bandwidth.
//
// Compile-time: A and B (the stored types), Real (the working type), MAX_AXES, DEPTH, BACKWARD.
#include "pixel.cuh"
#include "reduce.cuh"

constexpr int ARRAYS = 4;  // a, b and their gradients

struct Axis {
  int64 size;
  int64 strides[ARRAYS];
};

struct Distance {
  Axis axes[MAX_AXES];  // the line first
  int64 group_strides[ARRAYS];
  int64 steps[ARRAYS];  // between the elements of a lane
  int64 groups;
  int64 teams;   // of a group
  int64 pieces;  // of a group
  int64 first_slope, slope_stride;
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
__device__ __forceinline__ void load_differences(const Distance& p, const Share& share, const A* a,
                                                 const B* b, Real (&differences)[DEPTH]) {
  A from_a[DEPTH] = {};
  B from_b[DEPTH] = {};
  a += share.offsets[0];
  b += share.offsets[1];
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    if (share.has(p, i)) from_a[i] = *a;
    if (share.has(p, i)) from_b[i] = *b;
    a = settled(a + p.steps[0]);
    b = settled(b + p.steps[1]);
  }
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    differences[i] = Real(from_a[i]) - Real(from_b[i]);
  }
}

extern "C" __global__ void distance(const Distance p, const A* __restrict__ a,
                                    const B* __restrict__ b, double* partials, const Real* upstream,
                                    const Real* slopes, A* __restrict__ grad_a,
                                    B* __restrict__ grad_b) {
  const int64 team = int64(blockIdx.x) * (blockDim.x / p.lanes) + threadIdx.x / p.lanes;
  const int64 group = team / p.teams;
  const int64 end = group < p.groups ? p.pieces : 0;
  double sum = 0;
#pragma unroll 1
  for (int64 piece = team - group * p.teams; piece < end; piece += p.teams) {
    const Share share(p, group, piece);
    Real differences[DEPTH];
    load_differences(p, share, a, b, differences);
    if constexpr (BACKWARD) {
      const Real slope = *upstream * slopes[p.first_slope + group * p.slope_stride];
      A* to_a = grad_a + share.offsets[2];
      B* to_b = grad_b + share.offsets[3];
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        const Real d = differences[i];
        const Real gradient = slope * (d > 0 ? 1 : d < 0 ? -1 : d);
        if (grad_a && share.has(p, i)) *to_a = A(gradient);
        if (grad_b && share.has(p, i)) *to_b = B(-gradient);
        to_a = settled(to_a + p.steps[2]);
        to_b = settled(to_b + p.steps[3]);
      }
    } else {
      Real piece_sum = 0;
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        piece_sum += fabs(differences[i]);
      }
      sum += piece_sum;
    }
  }
  if constexpr (!BACKWARD) {
    sum = team_sum(sum, p.lanes);
    if (end && (threadIdx.x & (p.lanes - 1)) == 0) partials[team] = sum;
  }
}
