// The second stage of a reduction: out[g] = factor * sum(partials[g][:]).
//
// A block owns one group g. Bound by the launch.
//
// Compile-time: Out (the stored type), INVERTS (1 to store the reciprocal, or 0 for a sum of 0).
#include "common/pixel.cuh"
#include "common/reduce.cuh"

struct FinishSum {
  int64 count;
  double factor;
};

extern "C" __global__ void finish_sum(const FinishSum p, const double* partials, Out* out) {
  const double* group = partials + blockIdx.x * p.count;
  double sum = 0;
  for (int64 i = threadIdx.x; i < p.count; i += blockDim.x) {
    sum += group[i];
  }
  sum = block_sum(sum, shared_memory<double[WARP]>());
  sum *= p.factor;
  if (threadIdx.x == 0) out[blockIdx.x] = Out(INVERTS && sum != 0 ? 1 / sum : sum);
}
