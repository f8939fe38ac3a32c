// What a tile that streams through a volume is written with.
//
// The tile is one plane thick. At each step it takes the next plane of its run through all the
// turns, each of which works some planes behind the one before it. A place on one axis is an
// int, even where offsets take 64 bits, since wider ones would spill.
//
// Compile-time: Real, Index.
#ifndef CUPYOPS_STREAM_CUH
#define CUPYOPS_STREAM_CUH

#include "compiler/tile.cuh"

// A block's place on the axis that it streams along. A `lag` counts back from the newest plane.
struct Stream {
  const int length;
  const int first;  // of the planes that the block stores
  const int owned;
  int step = 0;  // from `first` to the newest plane

  __device__ Stream(int length, int tile, int run)
      : length(length), first(tile * run), owned(min(run, length - first)) {}

  __device__ void start(int halo) { step = -halo; }
  __device__ bool goes_on(int lag) const { return step - lag < owned; }
  __device__ void advance() { ++step; }

  __device__ int behind(int lag) const { return wrap(first + step - lag, length); }
  __device__ bool owns(int lag) const { return within(step - lag, owned); }
};

// Two halves of shared memory, which turns use alternately. So a turn may offer its values while
// slower threads still read those of the turn before, and no barrier lies between the two.
template <int SIZE>
struct Halves {
  int start = 0;

  __device__ void swap() { start = SIZE - start; }
};

#endif
