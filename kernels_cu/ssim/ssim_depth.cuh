// How threads cover volumes for the passes along their depth. A thread has one row and column, and
// marches through a band of slices. Neighbouring threads have neighbouring columns.
//
// Compile-time: THREADS.
#ifndef CUPYOPS_SSIM_DEPTH_CUH
#define CUPYOPS_SSIM_DEPTH_CUH

#include "ssim/ssim_terms.cuh"

struct Depth {
  Terms terms;
  int64 channels;
  int32 blocks_per_band;
  int32 bands;  // of a volume
  int32 blocks_per_result;
  int32 band_length;
  int32 height;
  int32 width;
};

struct Line {
  int64 volume, image, channel;
  int row, column;
  Band band;
  bool exists;  // false past the last pixel of a slice

  __device__ __forceinline__ explicit Line(const Depth& p) {
    const int which = blockIdx.x / p.blocks_per_band;
    volume = which / p.bands;
    image = volume / p.channels;
    channel = volume % p.channels;
    const int first = which % p.bands * p.band_length;
    band = {first, min(first + p.band_length, p.terms.depth)};
    move_to(p, int64(blockIdx.x % p.blocks_per_band) * THREADS + threadIdx.x);
  }

  __device__ __forceinline__ void move_to(const Depth& p, int64 pixel) {
    exists = pixel / p.width < p.height;
    row = exists ? pixel / p.width : 0;
    column = pixel % p.width;
  }

  // Of an array that lacks `border` pixels at each edge of the depth.
  template <typename T>
  __device__ __forceinline__ Column<T> of(T* array, const Strides& s, int border = 0) const {
    return {array + s.at(image, channel, -border, row, column), s.slice};
  }
};

#endif
