// How threads cover a sinogram, in the kernels that write one.
//
// A thread owns RUN pixels of one column: those of RUN items of the batch or, if the scan is
// UPRIGHT, of RUN rows. A warp has 32 neighbouring columns. A block's warps take neighbouring rows,
// or in 2D neighbouring views, so that they meet the same voxels at about the same time. So do the
// blocks that run together, since views change before rows.
//
// A warp's rays cross each plane side by side along x, unless they run along x. Those read a copy
// of the volume whose last two axes are swapped in memory, so that their loads coalesce too.
//
// Compile-time: THREADS, and what the header lists.
#ifndef CUPYOPS_PIXELS_CUH
#define CUPYOPS_PIXELS_CUH

#include "projection/view.cuh"

constexpr int ROWS = RUN / ITEMS;

struct ToSinogram {
  Scan scan;
  int64 swapped_item;
  Index swapped_strides[AXES];
};

struct Pixel {
  int64 item;
  int view, row, column;
  bool exists;

  __device__ __forceinline__ explicit Pixel(const Scan& scan) {
    constexpr int WARPS = THREADS / WARP;
    const int warp = threadIdx.x / WARP;
    Digits block;
    column = block.next(scan.columns, WARP) + threadIdx.x % WARP;
    view = AXES == 3 ? block.next(scan.views, 1) : block.next(scan.views, WARPS) + warp;
    row = AXES == 3 ? block.next(scan.rows, WARPS * ROWS) + warp * ROWS : 0;
    item = int64(block.rest) * ITEMS;
    exists = column < scan.columns && row < scan.rows && view < scan.views;
    view = min(view, scan.views - 1);
  }

  __device__ __forceinline__ Ray ray(const Scan& scan, const View* views, int r = 0) const {
    return Ray(views[view], column - centre_of(scan.columns), row + r - centre_of(scan.rows));
  }

  __device__ __forceinline__ void store(const Scan& scan, Out* sinogram,
                                        const Real (&sums)[RUN]) const {
    if (!exists) return;
    sinogram += view * scan.view_stride + row * scan.row_stride + column * scan.column_stride;
    store_run(sinogram + item * scan.sinogram_item, UPRIGHT ? scan.row_stride : scan.sinogram_item,
              UPRIGHT ? scan.rows - row : scan.items - item, sums);
  }
};

// The volumes that a thread reads, as suits the main axis of its ray.
struct Volumes : Items {
  Index strides[AXES];

  __device__ __forceinline__ Volumes(const ToSinogram& p, int64 item, int main, const In* volume,
                                     const In* swapped)
      : Items(main == X ? swapped : volume, main == X ? p.swapped_item : p.scan.volume_item, item,
              p.scan.items) {
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      strides[axis] = main == X ? p.swapped_strides[axis] : p.scan.volume_strides[axis];
    }
  }
};

#endif
