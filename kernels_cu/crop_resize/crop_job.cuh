// What crop_plan.cu works out for each image, and crop_resize.cu then follows.
//
// Compile-time: what the header lists.
#ifndef CUPYOPS_CROP_JOB_CUH
#define CUPYOPS_CROP_JOB_CUH

#include "resize/resample_axis.cuh"

constexpr int THREADS_SHIFT = 8;  // a block has 2^8 threads
constexpr int SHARE_SHIFT = 2;    // and each of them 2^2 pixels of a tile

// Whether each output is a copy of one input.
[[maybe_unused]] constexpr bool MOVES = MODE == NEAREST && !TRANSPOSED;

// An image in memory. Strides count bytes, and a flip is a negative one.
struct View {
  char* corner;
  int64 channel, row, column;
};

// The banded matrix of one axis. The ranges' ends never fall, not even those of the empty ones.
struct Filter {
  const Range* ranges;  // the inputs under each output
  const Real* weights;  // at output * per_output + input * per_input
  int32 per_output, per_input;
  int32 outputs;
  int32 shift;  // a tile has 2^shift outputs
};

struct Job {
  View source, target;
  Filter first, second;  // in the order in which they are applied
  int64 vertical_first;
};

// The work of one block: a job, or -1 for none, and the tile's first output under each filter.
struct Tile {
  int32 job;
  int32 first, second;
};

static_assert(sizeof(Job) == 136 && sizeof(Tile) == 12, "ops/crop_resize/cuda.py has these");

#endif
