// An axis's weights, laid out as resample.cu reads them.
//
// A table for rows has a part for each group of ROWS outputs, with weights[input][ROWS]. Every
// other group takes its inputs upwards, so that two neighbours read the rows that they share at the
// same time, and one finds them in the cache. A table for columns has a part for each tile, with
// each output's first input and weights[tap / 4][output][4].
//
// Compile-time: Real, ROWS.
#ifndef CUPYOPS_RESAMPLE_TABLE_CUH
#define CUPYOPS_RESAMPLE_TABLE_CUH

#include "common/pixel.cuh"

struct alignas(16) Quad {
  Real v[4];
};

// The inputs under a part's outputs.
struct alignas(16) Span {
  int32 first;
  int32 end;
  int32 taps;  // the most that one column has

  // Every column reads as many taps, so the last ones start early.
  __device__ __forceinline__ int start_of(int own_first) const {
    return min(own_first, end - taps);
  }
};

struct Table {
  int64 spans;  // where these three arrays lie in the memory for tables, in bytes
  int64 firsts;
  int64 weights;
  int32 outputs;  // 0 if the axis is left as it is
  int32 part_width;
  int32 depth;  // the room for the inputs of a group, or for the quads of a column
  int32 pitch;  // between the quads of a column
};

// The part of a table that is stored at number `place`.
struct Part {
  Span* span;
  int32* firsts;
  Quad* weights;

  __device__ __forceinline__ Part(const Table& table, const char* memory, int place, bool of_rows)
      : span((Span*)(memory + table.spans) + place),
        firsts((int32*)(memory + table.firsts) + place * table.part_width),
        weights((Quad*)(memory + table.weights) +
                int64(place) * (of_rows ? table.depth * (ROWS / 4) : table.part_width)) {}
};

#endif
