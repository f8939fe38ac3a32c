// The exact transpose of project.cu in 3D, as a gather. In each view, a voxel finds the pixels
// whose rays may pass within one voxel of it, and works out the weight that each of those rays
// gives it.
//
// A thread owns a run of voxels (voxels.cuh). In an upright scan, the rays of one column share
// their path in the plane, so the slices of a run share that part of the weight. Bound by
// instruction issue.
#include "projection/voxels.cuh"

// On a multiprocessor. Left to itself, the compiler saves registers by working things out again.
constexpr int BLOCKS = sizeof(Real) == 4 ? 3 : 1;

// The columns or rows whose rays may give a point weight. It is the shadow of the square, or in the
// plane the line, that reaches one voxel from the point across a ray's main axis.
template <int FIRST_AXIS>
__device__ __forceinline__ Range shadow(const View& view, int which, const Vector& point,
                                        int length) {
  const Real depth = DIVERGES ? view.depth(point) : 1;
  const Real centre = view.onto[which](point) * (DIVERGES ? reciprocal(depth) : 1);
  Real total = -0.0, least = 1e30, nearer = -0.0;
#pragma unroll
  for (int axis = FIRST_AXIS; axis < AXES; ++axis) {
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

// How a ray passes a point, in the plane through the point that lies across the ray's main axis.
struct Passing {
  Real per_plane;  // 1 over the direction's part along the main axis
  Real travel;     // from the ray's own point to that plane, in directions

  __device__ __forceinline__ Passing(const Ray& ray, int main, const Vector& point)
      : per_plane(reciprocal(along(ray.direction, main))),
        travel((along(point, main) - along(ray.point, main)) * per_plane) {}

  // The weight of linear interpolation along the k-th other axis, which is negative beyond a voxel.
  __device__ __forceinline__ Real weight(const Ray& ray, int main, int k,
                                         const Vector& point) const {
    const Real start = across(ray.point, main, k) - across(point, main, k);
    return hat(fma(travel, across(ray.direction, main, k), start));
  }
};

__device__ __forceinline__ Real weight_of(const Ray& ray, const Vector& point,
                                          const Vector& voxel) {
  const int main = ray.main_axis();
  const Passing passing(ray, main, point);
  Real weight = square_root(ray.squared_length(voxel)) * magnitude(passing.per_plane);
#pragma unroll
  for (int k = 0; k < AXES - 1; ++k) {
    weight *= fmax(passing.weight(ray, main, k, point), Real(0));
  }
  return weight;
}

// Adds one column of an upright scan to a run of slices. No ray of it has z as its main axis.
__device__ __forceinline__ void add_column(const Scan& scan, const View& view, Real column,
                                           const Vector& point, const In* pixels, Index offset,
                                           Real (&sums)[RUN]) {
  const Ray ray(view, column, 0);
  const int main = ray.main_axis_in_plane();
  const Passing passing(ray, main, point);
  const Real shared = passing.weight(ray, main, 1, point) * magnitude(passing.per_plane);
  if (!(shared > 0)) return;

  // Row i, counted upwards, passes `bottom + i rise` above the first slice. Its length times
  // `shared` is the square root of `level + (tilt + i tilt_step)^2`.
  const Real row_step = view.steps[ROW][0];
  const Real signed_rise = DIVERGES ? fma(passing.travel, row_step, row_step) : row_step;
  const Real rise = fmax(magnitude(signed_rise), Real(1e-20)), per_rise = reciprocal(rise);
  const Real middle = fma(passing.travel, ray.direction[0], ray.point[0] - point[0]);
  const Real bottom = fma(-centre_of(scan.rows), rise, middle);
  const Real level = ray.squared_length(scan.voxel, Y) * shared * shared;
  const Real tilt_step =
      DIVERGES ? (signed_rise < 0 ? -row_step : row_step) * scan.voxel[0] * shared : 0;
  const Real tilt =
      fma(-centre_of(scan.rows), tilt_step, ray.direction[0] * scan.voxel[0] * shared);
  const Index stride = signed_rise < 0 ? -scan.row_stride : scan.row_stride;
  if (signed_rise < 0) offset += (scan.rows - 1) * scan.row_stride;
  const auto first_row_above = [&](int slice) {
    return int(ceil(fmin(fmax((slice - bottom) * per_rise, Real(0)), Real(scan.rows))));
  };

  // Each row lies between two slices, and adds to both. A turn takes one row from each gap.
  bool has_more = true;
#pragma unroll 1
  for (int turn = 0; has_more; ++turn) {
    has_more = false;
    int end = first_row_above(-1);
#pragma unroll
    for (int k = -1; k < RUN; ++k) {
      const int row = end + turn;
      end = first_row_above(k + 1);
      has_more |= row + 1 < end;
      const Real upward = fma(Real(row), tilt_step, tilt);
      const Real pixel = row < end ? Real(pixels[offset + row * stride]) : 0;
      const Real value = pixel * square_root(fma(upward, upward, level));
      const Real fraction = fma(Real(row), rise, bottom - k);
      if (k >= 0) sums[k] = fma(1 - fraction, value, sums[k]);
      if (k + 1 < RUN) sums[k + 1] = fma(fraction, value, sums[k + 1]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    backproject(const ToVolume p, const View* __restrict__ views, const In* __restrict__ sinogram,
                Out* __restrict__ volume) {
  const Scan& scan = p.scan;
  const Voxels voxels(scan);
  if (!voxels.exist) return;
  const Sinograms sinograms(sinogram, scan.sinogram_item, voxels.item, scan.items);
  Real sums[RUN] = {};
#pragma unroll 1
  for (int v = 0; v < scan.views; ++v) {
    const View view = views[v];
    const Range columns = shadow<UPRIGHT ? Y : 0>(view, COLUMN, voxels.point, scan.columns);
    Range rows = {0, 0};
    if constexpr (!UPRIGHT) rows = shadow<0>(view, ROW, voxels.point, scan.rows);
#pragma unroll 1
    for (int c = columns.first; c <= columns.last; ++c) {
      const Real column = c - centre_of(scan.columns);
      const Index offset = v * scan.view_stride + c * scan.column_stride;
      if constexpr (UPRIGHT) {
        add_column(scan, view, column, voxels.point, sinograms.starts[0], offset, sums);
      } else {
#pragma unroll 1
        for (int r = rows.first; r <= rows.last; ++r) {
          const Ray ray(view, column, r - centre_of(scan.rows));
          const Real weight = weight_of(ray, voxels.point, scan.voxel);
          sinograms.add_if_positive(weight, offset + r * scan.row_stride, sums);
        }
      }
    }
  }
  voxels.store(scan, volume, sums);
}
