// The first stage of two sums of a mask for each result: over the pixels that have scores, and over
// those that have an L1 term. Only the mask's own elements are read, however it is broadcast.
//
// A warp takes pieces of rows in turn. Bound by the launch, or by memory for a mask of full size.
//
// Compile-time: Mask (the stored type).
#include "common/reduce.cuh"

constexpr int AXES = 5;  // image, channel, slice, row and column
constexpr int PIECE = 1024;

struct MaskSums {
  int64 lengths[AXES];  // for one result; 1 where the mask is broadcast
  int64 strides[AXES];
  int64 margins[AXES];  // the elements at each end that have no score
  int64 result_stride;
  int64 blocks_per_result;
  double repeats[2];  // how often an element counts in each sum
  int64 crops_both;   // whether the second sum also leaves out the margins
};

extern "C" __global__ void mask_sums(const MaskSums p, const Mask* __restrict__ mask,
                                     double* __restrict__ partials) {
  const int64 result = blockIdx.x / p.blocks_per_result;
  const int64 block = blockIdx.x % p.blocks_per_result;
  const int warps = blockDim.x / WARP;
  const int64 width = p.lengths[AXES - 1];
  const int64 pieces = (width + PIECE - 1) / PIECE;
  const int64 items = p.lengths[0] * p.lengths[1] * p.lengths[2] * p.lengths[3] * pieces;
  const auto is_scored = [&](int axis, int64 i) {
    return p.margins[axis] <= i && i < p.lengths[axis] - p.margins[axis];
  };

  double sums[2] = {};
  for (int64 item = block * warps + threadIdx.x / WARP; item < items;
       item += p.blocks_per_result * warps) {
    const Mask* row = mask + result * p.result_stride;
    bool scored_row = true;
    int64 rest = item / pieces;
#pragma unroll
    for (int axis = AXES - 2; axis >= 0; --axis) {
      row += rest % p.lengths[axis] * p.strides[axis];
      scored_row = scored_row && is_scored(axis, rest % p.lengths[axis]);
      rest /= p.lengths[axis];
    }
    const int64 first = item % pieces * PIECE;
#pragma unroll 8
    for (int64 i = first + threadIdx.x % WARP; i < min(first + PIECE, width); i += WARP) {
      const double weight = double(row[i * p.strides[AXES - 1]]);
      const bool scored = scored_row && is_scored(AXES - 1, i);
      if (scored) sums[0] += weight;
      if (scored || !p.crops_both) sums[1] += weight;
    }
  }
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    const double sum = block_sum(sums[k], shared_memory<double[2][WARP]>()[k]);
    const int64 partial = (2 * result + k) * p.blocks_per_result + block;
    if (threadIdx.x == 0) partials[partial] = sum * p.repeats[k];
  }
}
