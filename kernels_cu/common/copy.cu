// A dense copy of an array with any strides, for batch axes that do not merge as they lie.
//
// A thread copies RUN elements that are a block's width apart. Bound by memory bandwidth, or with
// many axes by their divisions.
//
// Compile-time: Bits (an integer type of the elements' size), Index (which holds the size), AXES,
// RUN.
#include "common/pixel.cuh"

struct Copy {
  int64 steps[AXES];  // of the source, from the target's innermost axis outwards
  Index sizes[AXES];
  Index size;
};

extern "C" __global__ void copy(const Copy p, const Bits* __restrict__ source,
                                Bits* __restrict__ target) {
  const Index first = Index(blockIdx.x) * blockDim.x * RUN + threadIdx.x;
  Bits values[RUN];
#pragma unroll
  for (int k = 0; k < RUN; ++k) {
    Index rest = min(Index(first + k * blockDim.x), Index(p.size - 1));
    int64 offset = 0;
#pragma unroll
    for (int axis = 0; axis < AXES - 1; ++axis) {
      offset += rest % p.sizes[axis] * p.steps[axis];
      rest /= p.sizes[axis];
    }
    values[k] = source[offset + rest * p.steps[AXES - 1]];
  }
#pragma unroll
  for (int k = 0; k < RUN; ++k) {
    if (first + k * blockDim.x < p.size) target[first + k * blockDim.x] = values[k];
  }
}
