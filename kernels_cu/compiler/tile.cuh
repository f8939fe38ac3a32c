// What the tiled kernels of cupyops/compiler are written with.
//
// A block holds a tile of the image's periodic extension. Each thread keeps a line of its pixels,
// the patch, in registers, and `n` counts along that. Pixels near the tile's edge lack neighbours
// and compute nonsense. The halo is as wide as that spreads, and is never stored.
//
// Compile-time: Real, Index.
#ifndef CUPYOPS_TILE_CUH
#define CUPYOPS_TILE_CUH

#include "compiler/graph.cuh"

// A thread's place on one axis. Its patch lies along this axis if PATCH is over 1.
template <int THREADS, int PATCH, int HALO, int OWNED, typename Place = Index>
struct Axis {
  const Place length;
  Place tile_first;
  const int in_tile;
  Place in_image;

  __device__ Axis(Place length, Place tile, int thread)
      : length(length), tile_first(tile * OWNED - HALO), in_tile(thread * PATCH) {
    in_image = tile_first + in_tile;
    if (within(in_image, length)) return;  // as in most tiles, whose loads then await no division
    in_image %= length;
    if (in_image < 0) in_image += length;
  }

  // Whether the whole tile does.
  __device__ bool lies_in(Index start, Index stop) const {
    return tile_first >= start && tile_first + THREADS * PATCH <= stop;
  }

  // In a tile that lies in the image.
  __device__ Coordinate at(int n) const { return {tile_first + in_tile, step(n)}; }

  __device__ Index wrapped(int n) const {
    const Place i = in_image + step(n);
    return step(n) && i >= length ? i - length : i;
  }

  // The compiler would otherwise hold all that follows from the place through a loop, and spill.
  __device__ void forget() {
    tile_first = unknown(tile_first);
    in_image = unknown(in_image);
  }

  __device__ bool owns(int n) const {
    const int place = in_tile + step(n);
    return place >= HALO && place < HALO + OWNED && tile_first + place < length;
  }

  static __device__ int step(int n) { return PATCH > 1 ? n : 0; }
};

// A value of each pixel in the patch, which neighbours read too. Shared memory has a row of THREADS
// for each `n`, so no access has a bank conflict. The patch goes on STRIDE threads later.
template <int PATCH, int THREADS, int STRIDE>
struct Field {
  Real own[PATCH];
  Real* const column;

  __device__ explicit Field(int start) : column(&shared_memory<Real>() + start + threadIdx.x) {}

  __device__ Real& operator[](int n) { return own[n]; }

  // Lets other threads read that many of the first and of the last pixels, after a barrier.
  __device__ __forceinline__ void offer(int first, int last) const {
#pragma unroll
    for (int n = 0; n < PATCH; ++n) {
      if (n < first || n >= PATCH - last) column[n * THREADS] = own[n];
    }
  }

  // Of the thread that is `aside` threads later. `n` may lie outside the patch.
  __device__ __forceinline__ Real at(int n, int aside) const {
    const int patches = (n - (n < 0 ? PATCH - 1 : 0)) / PATCH;
    if (patches == 0 && aside == 0) return own[n];
    return column[(n - patches * PATCH) * THREADS + patches * STRIDE + aside];
  }
};

#endif
