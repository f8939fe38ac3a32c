// The exact transpose of filtered backprojection's last step (gather_slices.cu), as a gather. A
// pixel sums the voxels whose own rays land within one pixel of it, which fill a wedge around its
// ray.
//
// A thread goes through the wedge a plane at a time (pixels.cuh). Bound by instruction issue.
#include "projection/pixels.cuh"

// The indices along a line whose rays land within one pixel of `target`. Along the line, the view's
// `onto` and `depth` start at its centre and change by their slopes. No depth there is negative.
__device__ __forceinline__ Range wedge(Real target, Real onto, Real onto_slope, Real depth,
                                       Real depth_slope, int length) {
  Bounds bounds;
  bounds.require(fma(1 - target, depth_slope, onto_slope), fma(1 - target, depth, onto));
  bounds.require(fma(1 + target, depth_slope, -onto_slope), fma(1 + target, depth, -onto));
  return bounds.on_axis(length);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    smear_transposed(const ToSinogram p, const View* __restrict__ views,
                     const In* __restrict__ volume, const In* __restrict__ swapped,
                     Out* __restrict__ sinogram) {
  const Scan& scan = p.scan;
  const Pixel pixel(scan);
  if (!pixel.exists) return;
  const View view = views[pixel.view];
  const Real column = pixel.column - centre_of(scan.columns),
             row = pixel.row - centre_of(scan.rows);
  const int main = pixel.ray(scan, views).main_axis_in_plane(), other = X + Y - main;
  const Volumes volumes(p, pixel.item, main, volume, swapped);
  const int planes = along(scan.shape, main), length = along(scan.shape, other);
  const Affine& onto = view.onto[COLUMN];

  Real sums[RUN] = {};
#pragma unroll 1
  for (int i = 0; i < planes; ++i) {
    Vector point = {};
    point[X] = main == X ? i - centre_of(planes) : 0;
    point[Y] = main == X ? 0 : i - centre_of(planes);
    const Range line = wedge(column, onto(point), along(onto.slopes, other), view.depth(point),
                             along(view.depth.slopes, other), length);
#pragma unroll 1
    for (int j = line.first; j <= line.last; ++j) {
      point[X] = main == X ? point[X] : j - centre_of(length);
      point[Y] = main == X ? j - centre_of(length) : point[Y];
      const Real depth = DIVERGES ? view.depth(point) : 1;
      const Real nearness = DIVERGES ? reciprocal(depth) : 1;
      const Real weight = hat(fma(onto(point), nearness, -column)) * nearness * nearness;
      const Index offset = i * along(volumes.strides, main) + j * along(volumes.strides, other);
      if constexpr (AXES == 2) {
        volumes.add_if_positive(weight, offset, sums);
      } else if (weight > 0) {
        const Real middle = view.onto[ROW](point), rise = view.onto[ROW].slopes[0];
        const Range slices = wedge(row, middle, rise, depth, 0, scan.shape[0]);
#pragma unroll 1
        for (int k = slices.first; k <= slices.last; ++k) {
          const Real miss = fma(fma(k - centre_of(scan.shape[0]), rise, middle), nearness, -row);
          volumes.add_if_positive(weight * hat(miss), offset + k * volumes.strides[0], sums);
        }
      }
    }
  }
  pixel.store(scan, sinogram, sums);
}
