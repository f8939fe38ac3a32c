// How threads cover arrays of one shape, whose elements fall into groups such as images.
//
// A team of up to 32 lanes takes pieces of one line of a group, DEPTH elements a lane, so any
// strides and alignment are read alike. A large group has many teams, and a block may hold many
// small groups.
//
// Compile-time: ARRAYS, MAX_AXES, DEPTH.
#ifndef CUPYOPS_WALK_CUH
#define CUPYOPS_WALK_CUH

#include "common/reduce.cuh"

struct Axis {
  int64 size;
  int64 strides[ARRAYS];
};

struct Walk {
  Axis axes[MAX_AXES];  // the line first
  int64 group_strides[ARRAYS];
  int64 steps[ARRAYS];  // between the elements of a lane
  int64 groups;
  int64 teams;   // of a group
  int64 pieces;  // of a group
  int rank;
  int lanes;
};

// A thread's team. It takes the pieces from `first` to `end`, in steps of the group's teams.
struct Team {
  int64 index, group, first, end;

  __device__ explicit Team(const Walk& p) {
    index = int64(blockIdx.x) * (blockDim.x / p.lanes) + threadIdx.x / p.lanes;
    group = index / p.teams;
    first = index - group * p.teams;
    end = group < p.groups ? p.pieces : 0;
  }

  // Stores the sum over the team's lanes. Every thread must call it.
  __device__ void store_sum(const Walk& p, double sum, double* partials) const {
    sum = team_sum(sum, p.lanes);
    if (end && (threadIdx.x & (p.lanes - 1)) == 0) partials[index] = sum;
  }
};

// A lane's share of a piece.
struct Share {
  int64 offsets[ARRAYS];  // of its first element
  int left;               // the elements of the piece from that one on

  __device__ Share(const Walk& p, int64 group, int64 piece) {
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

  __device__ bool has(const Walk& p, int i) const { return i * p.lanes < left; }
};

// All the loads come before any is used, so that they overlap.
template <typename T>
__device__ __forceinline__ void load(const Walk& p, const Share& share, int array, const T* from,
                                     T (&values)[DEPTH]) {
  from += share.offsets[array];
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    if (share.has(p, i)) values[i] = *from;
    from = settled(from + p.steps[array]);
  }
}

template <typename T, typename Value>
__device__ __forceinline__ void store(const Walk& p, const Share& share, int array, T* to,
                                      const Value& value) {
  to += share.offsets[array];
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    if (share.has(p, i)) *to = T(value(i));
    to = settled(to + p.steps[array]);
  }
}

#endif
