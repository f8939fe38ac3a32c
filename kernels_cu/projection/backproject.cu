// The exact transpose of project.cu for any scan in 3D, as a gather. In each view, a voxel finds
// the pixels whose rays may pass within one voxel of it, and works out the weight that each of
// those rays gives it. An upright scan takes gather_slices.cu, which is several times faster.
//
// A thread owns one voxel of RUN items (voxels.cuh). Bound by instruction issue.
#include "projection/voxels.cuh"

// On a multiprocessor. Left to itself, the compiler saves registers by working things out again.
constexpr int BLOCKS = sizeof(Real) == 4 ? 3 : 1;

// The columns or rows whose rays may give a point weight. It is the shadow of the square that
// reaches one voxel from the point across a ray's main axis.
__device__ __forceinline__ Range shadow(const View& view, int which, const Vector& point,
                                        int length) {
  const Real depth = DIVERGES ? view.depth(point) : 1;
  const Real centre = view.onto[which](point) * (DIVERGES ? reciprocal(depth) : 1);
  Real total = -0.0, least = 1e30, nearer = -0.0;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) {
    const Real deeper = DIVERGES ? view.depth.slopes[axis] : 0;
    const Real change = magnitude(view.onto[which].slopes[axis] - (DIVERGES ? centre * deeper : 0));
    total += change;
    least = fmin(least, change);
    nearer += magnitude(deeper);
  }
  // A square that reaches the source's own plane has no bounded shadow.
  if (DIVERGES && !(magnitude(depth) > nearer)) return {0, length - 1};
  const Real half = (total - least) * (DIVERGES ? reciprocal(magnitude(depth) - nearer) : 1);
  return Range::between(centre - half, centre + half, length);
}

// A ray's weight for a point, from where it crosses the point's plane across its main axis.
__device__ __forceinline__ Real weight_of(const Ray& ray, const Vector& point,
                                          const Vector& voxel) {
  const int main = ray.main_axis();
  const Real per_plane = reciprocal(along(ray.direction, main));
  const Real travel = (along(point, main) - along(ray.point, main)) * per_plane;
  Real weight = square_root(ray.squared_length(voxel)) * magnitude(per_plane);
#pragma unroll
  for (int k = 0; k < AXES - 1; ++k) {
    const Real start = across(ray.point, main, k) - across(point, main, k);
    weight *= saturated(hat(fma(travel, across(ray.direction, main, k), start)));
  }
  return weight;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    backproject(const ToVolume p, const View* __restrict__ views, const In* __restrict__ sinogram,
                Out* __restrict__ volume) {
  const Scan& scan = p.scan;
  const Voxels voxels(scan);
  if (!voxels.exist) return;
  const Items sinograms(sinogram, scan.sinogram_item, voxels.item, scan.items);
  Real sums[RUN] = {};
#pragma unroll 1
  for (int v = 0; v < scan.views; ++v) {
    const View view = views[v];
    const Range columns = shadow(view, COLUMN, voxels.point, scan.columns);
    const Range rows = shadow(view, ROW, voxels.point, scan.rows);
#pragma unroll 1
    for (int c = columns.first; c <= columns.last; ++c) {
      const Index offset = v * scan.view_stride + c * scan.column_stride;
#pragma unroll 1
      for (int r = rows.first; r <= rows.last; ++r) {
        const Ray ray(view, c - centre_of(scan.columns), r - centre_of(scan.rows));
        const Real weight = weight_of(ray, voxels.point, scan.voxel);
        sinograms.add_if_positive(weight, offset + r * scan.row_stride, sums);
      }
    }
  }
  voxels.store(scan, volume, sums);
}
