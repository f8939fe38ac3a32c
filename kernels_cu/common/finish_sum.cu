// The second stage of a reduction: out[g] = factor * sum(partials[g][:]).
//
// A block owns one group g. Bound by the launch.
//
// Compile-time: Partial and Out (the types read and stored), INVERTS (1 to store the reciprocal, or
// 0 for a sum of 0).
#include "common/pixel.cuh"
#include "common/reduce.cuh"

struct FinishSum {
  int64 count;
  double factor;
};

extern "C" __global__ void finish_sum(const FinishSum p, const Partial* partials, Out* out) {
  const Partial* group = partials + blockIdx.x * p.count;
  double sum = 0;
  for (int64 i = threadIdx.x; i < p.count; i += blockDim.x) {
    sum += group[i];
  }
  sum = block_sum(sum, shared_memory<double[WARP]>());
  sum *= p.factor;
  if (threadIdx.x == 0) out[blockIdx.x] = Out(INVERTS && sum != 0 ? 1 / sum : sum);
}
