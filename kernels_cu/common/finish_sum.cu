// The second stage of a reduction: out[g] = factor * sum(partials[g][:]).
//
// A block owns one group g. Once `out` is full, the groups go to `second` and then to `third`.
// Bound by the launch.
//
// Compile-time: Out (the stored type), INVERTS (1 to store the reciprocal, or 0 for a sum of 0).
#include "common/pixel.cuh"
#include "common/reduce.cuh"

struct FinishSum {
  int64 count;
  double factor;
  unsigned groups;  // of each output
};

extern "C" __global__ void finish_sum(const FinishSum p, const double* partials, Out* out,
                                      Out* second, Out* third) {
  const double* group = partials + blockIdx.x * p.count;
  double sum = 0;
  for (int64 i = threadIdx.x; i < p.count; i += blockDim.x) {
    sum += group[i];
  }
  sum = block_sum(sum, shared_memory<double[WARP]>());
  sum *= p.factor;
  const unsigned which = blockIdx.x / p.groups;
  if (which) out = which == 1 ? second : third;
  if (threadIdx.x == 0) out[blockIdx.x % p.groups] = Out(INVERTS && sum != 0 ? 1 / sum : sum);
}
