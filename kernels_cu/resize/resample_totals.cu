// The sum of the weights in each of an axis's windows, for a transposed table whose windows are so
// long that many of its parts would each sum the same one again.
//
// A block is one warp, and owns a window. Bound by the latency of that warp.
//
// Compile-time: what the header lists.
#include "resize/resample_writer.cuh"

struct Totals {
  Axis axis;
  int64 totals;  // where they go in the memory for tables, in bytes
};

extern "C" __global__ void resample_totals(const Totals p, char* memory) {
  const Window w = p.axis.window(blockIdx.x);
  const double total = team_sum(sum_weights(p.axis, w, w.first + threadIdx.x, WARP), WARP);
  if (threadIdx.x == 0) ((double*)(memory + p.totals))[blockIdx.x] = total;
}
