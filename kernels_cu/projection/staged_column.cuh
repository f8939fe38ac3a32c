// A column of the detector in shared memory, and what it adds to a thread's run of voxels.
//
// In 2D its values are those of RUN images, side by side so that one wide load serves four. In 3D
// they are some rows of one sinogram. For Joseph's method, each is multiplied by its ray's length
// from plane to plane.
//
// Compile-time: HEIGHT (the values), and what the header lists.
#ifndef CUPYOPS_STAGED_COLUMN_CUH
#define CUPYOPS_STAGED_COLUMN_CUH

#include "projection/shadow.cuh"

// The maps take a point to the plane through it that lies across the rays' main axis.
struct alignas(16) Column {
  Real values[HEIGHT];
  Planar distance;  // how far from the point the rays pass there
#if AXES == 3
  Planar travel;  // from the rays' own points to there, in directions
#endif
};

__device__ __forceinline__ void stage(Column& staged, const Scan& scan, const View& view,
                                      int column, Range rows, const Items& sinograms,
                                      Index offset) {
  const Ray ray(view, column - centre_of(scan.columns), 0);
  const int main = ray.main_axis_in_plane();
  const Real slope = ray.slope(main, AXES - 2);
  staged.distance = {main == Y ? slope : -1, main == X ? slope : -1, ray.middle(main, AXES - 2)};
#if AXES == 2
  Real values[RUN] = {};
  sinograms.add(SMEARS ? 1 : ray.step(main, scan.voxel), offset, values);
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    staged.values[i] = values[i];
  }
#else
  const Real per_plane = 1 / along(ray.direction, main);
  staged.travel = {main == Y ? per_plane : 0, main == X ? per_plane : 0,
                   -along(ray.point, main) * per_plane};
  const Real level = ray.squared_length(scan.voxel, Y) * per_plane * per_plane;
#pragma unroll 8
  for (int row = rows.first; row <= rows.last; ++row) {
    const Real climb = Ray(view, 0, row - centre_of(scan.rows)).direction[0];
    const Real upward = climb * (scan.voxel[0] * per_plane);
    const Real length = SMEARS ? 1 : square_root(fma(upward, upward, level));
    staged.values[row - rows.first] =
        length * Real(sinograms.starts[0][offset + row * scan.row_stride]);
  }
#endif
}

__device__ __forceinline__ void add_images(const Column column, Real weight, Real (&sums)[RUN]) {
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    if (weight > 0) sums[i] = fma(weight, column.values[i], sums[i]);
  }
}

// Slice k takes a linear sample of `count` values, at the index `first + k step`.
__device__ __forceinline__ void add_samples(const Real* values, int count, Real first, Real step,
                                            Real weight, Real (&sums)[RUN]) {
#pragma unroll
  for (int k = 0; k < RUN; ++k) {
    const Real position = fmin(fmax(fma(Real(k), step, first), Real(-2)), Real(HEIGHT));
    const int below = int(floor(position));
    const Real upper = (position - below) * weight;
    if (unsigned(below) < unsigned(count)) sums[k] = fma(weight - upper, values[below], sums[k]);
    if (unsigned(below + 1) < unsigned(count)) sums[k] = fma(upper, values[below + 1], sums[k]);
  }
}

// The ray of value i passes `bottom + i rise` above the first slice. It lies in the gap between two
// slices, and adds to both. A turn takes one ray from each gap.
__device__ __forceinline__ void add_rays(const Real* values, int count, Real bottom, Real rise,
                                         Real weight, Real (&sums)[RUN]) {
  int stride = 1;
  if (rise < 0) {
    values += count - 1, stride = -1;
    bottom = fma(Real(count - 1), rise, bottom), rise = -rise;
  }
  const Real per_slice = reciprocal(fmax(rise, Real(1e-20)));
  const auto first_above = [&](int slice) {  // The conversion makes 0 of a negative index.
    const Real i = fma(Real(slice), per_slice, -bottom * per_slice);
    return int(min(sizeof(i) == 4 ? __float2uint_ru(i) : __double2uint_ru(i), unsigned(count)));
  };
  const int turns = int(fmin(per_slice + Real(1.001), Real(count)));  // with room for rounding
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
#pragma unroll
    for (int k = -1; k < RUN; ++k) {
      const int i = first_above(k) + turn;
      const Real value = weight * (i < first_above(k + 1) ? values[i * stride] : 0);
      const Real fraction = fma(Real(i), rise, bottom) - k;
      if (k >= 0) sums[k] = fma(1 - fraction, value, sums[k]);
      if (k + 1 < RUN) sums[k + 1] = fma(fraction, value, sums[k + 1]);
    }
  }
}

#endif
