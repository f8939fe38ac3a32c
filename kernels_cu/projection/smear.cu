// The last step of filtered backprojection in 3D. In each view, a voxel takes a linear sample of
// the detector where its own ray lands, over the square of its depth. The scan is upright.
//
// A thread owns a run of voxels (voxels.cuh), which share their column. Bound by loads from the L1
// cache.
#include "projection/voxels.cuh"

// The two pixels around a position on an axis of the detector. One that is outside has no weight.
struct Neighbours {
  int first;
  Real weights[2];

  __device__ __forceinline__ Neighbours(Real from_centre, int length) {
    const Real position = fmin(fmax(from_centre + centre_of(length), Real(-1)), Real(length));
    first = int(floor(position));
    const Real fraction = position - first;
    weights[0] = unsigned(first) < unsigned(length) ? 1 - fraction : 0;
    weights[1] = unsigned(first + 1) < unsigned(length) ? fraction : 0;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    smear(const ToVolume p, const View* __restrict__ views, const In* __restrict__ sinogram,
          Out* __restrict__ volume) {
  const Scan& scan = p.scan;
  const Voxels voxels(scan);
  if (!voxels.exist) return;
  const Sinograms sinograms(sinogram, scan.sinogram_item, voxels.item, scan.items);
  Real sums[RUN] = {};
#pragma unroll 1
  for (int v = 0; v < scan.views; ++v) {
    const View& view = views[v];
    const Real depth = view.depth(voxels.point);
    if (depth <= 0) continue;
    const Real nearness = reciprocal(depth);
    const Neighbours columns(view.onto[COLUMN](voxels.point) * nearness, scan.columns);
    const Index offset = v * scan.view_stride + columns.first * scan.column_stride;
    const Affine& onto_row = view.onto[ROW];
    const Real bottom = onto_row(voxels.point) * nearness, rise = onto_row.slopes[0] * nearness;
#pragma unroll
    for (int k = 0; k < RUN; ++k) {
      const Neighbours rows(fma(Real(k), rise, bottom), scan.rows);
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) {
        const Real weight =
            rows.weights[tap / 2] * (columns.weights[tap % 2] * nearness * nearness);
        const Index at =
            offset + (rows.first + tap / 2) * scan.row_stride + tap % 2 * scan.column_stride;
        sinograms.add_if_positive(weight, at, &sums[k]);
      }
    }
  }
  voxels.store(scan, volume, sums);
}
