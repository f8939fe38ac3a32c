// How threads cover a volume, in the kernels that write one.
//
// A thread owns RUN voxels that share their place in the plane: those of RUN items of the batch or,
// if the scan is UPRIGHT, of RUN slices. A warp is a patch of 8 by 4, whose shadow on the detector
// is small from any side.
#ifndef CUPYOPS_VOXELS_CUH
#define CUPYOPS_VOXELS_CUH

#include "projection/view.cuh"

constexpr int TILE = 16;  // a block's side
constexpr int THREADS = TILE * TILE;

struct ToVolume {
  Scan scan;
};

struct Voxels {
  int64 item;
  int index[AXES];  // of the first
  Vector point;
  bool exist;

  __device__ __forceinline__ explicit Voxels(const Scan& scan) {
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    Digits block;
    index[X] = block.next(scan.shape[X], TILE) + warp % 2 * 8 + lane % 8;
    index[Y] = block.next(scan.shape[Y], TILE) + warp / 2 * 4 + lane / 8;
    if (AXES == 3) index[0] = block.next(scan.shape[0], UPRIGHT ? RUN : 1);
    item = int64(block.rest) * ITEMS;
    exist = index[X] < scan.shape[X] && index[Y] < scan.shape[Y];
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      point[axis] = index[axis] - centre_of(scan.shape[axis]);
    }
  }

  __device__ __forceinline__ void store(const Scan& scan, Out* volume,
                                        const Real (&sums)[RUN]) const {
    volume += item * scan.volume_item;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      volume += index[axis] * scan.volume_strides[axis];
    }
    store_run(volume, UPRIGHT ? scan.volume_strides[0] : scan.volume_item,
              UPRIGHT ? scan.shape[0] - index[0] : scan.items - item, sums);
  }
};

#endif
