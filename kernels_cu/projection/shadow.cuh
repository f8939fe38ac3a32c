// Where a block's voxels (voxels.cuh) land on the detector, in a 2D or an upright scan. There, all
// that concerns columns happens in the plane.
//
// Compile-time: SMEARS (whether a voxel samples the detector, or rays sample the voxels), and what
// the header lists.
#ifndef CUPYOPS_SHADOW_CUH
#define CUPYOPS_SHADOW_CUH

#include "projection/voxels.cuh"

// An affine map of a point's place in the plane.
struct Planar {
  Real per_y, per_x, constant;

  static __device__ __forceinline__ Planar of(const Affine& map) {
    return {map.slopes[Y], map.slopes[X], map.constant};
  }

  __device__ __forceinline__ Real operator()(const Vector& point) const {
    return fma(per_y, point[Y], fma(per_x, point[X], constant));
  }
};

// The least and the most of some numbers.
struct Extent {
  Real low = 1e30, high = -1e30;

  __device__ __forceinline__ void take(Real v) {
    low = fmin(low, v);
    high = fmax(high, v);
  }
};

struct Shadow {
  Planar onto, depth;  // as the view's, for columns
  Real half;           // a voxel's own columns lie within this of where it lands
  Range columns, rows;
};

// `corner` is the block's first voxel. A ray gives weight to points within one voxel of it along x
// or along y, and along z. A sample reaches one pixel.
__device__ __forceinline__ Shadow shadow_of(const Scan& scan, const View& view,
                                            const Vector& corner) {
  constexpr Real VOXELS = SMEARS ? 0 : 1, PIXELS = 1 - VOXELS;
  const Planar onto = Planar::of(view.onto[COLUMN]), depth = Planar::of(view.depth);
  Extent depths, columns, rows;
#pragma unroll
  for (int i = 0; i < 1 << AXES; ++i) {
    Vector point;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      const int side = axis < Y ? RUN : TILE;
      point[axis] = corner[axis] + (i >> axis & 1 ? side - 1 + VOXELS : -VOXELS);
    }
    const Real nearness = DIVERGES ? reciprocal(depth(point)) : 1;
    depths.take(DIVERGES ? depth(point) : 1);
    columns.take(onto(point) * nearness);
    rows.take(AXES == 3 ? view.onto[AXES - 2](point) * nearness : 0);
  }
  const Real clearance = fmax(depths.low, -depths.high);
  if (!(clearance > 0)) {  // the block reaches the source's own plane, so any ray may cross it
    const Range all_columns = {0, scan.columns - 1}, all_rows = {0, scan.rows - 1};
    return SMEARS ? Shadow{onto, depth, 1, all_columns, all_rows}
                  : Shadow{{}, {0, 0, 1}, 1e30, all_columns, all_rows};
  }
  const auto change = [&](Real column) {
    return fmax(magnitude(fma(-column, depth.per_y, onto.per_y)),
                magnitude(fma(-column, depth.per_x, onto.per_x)));
  };
  const Real half = fmax(change(columns.low), change(columns.high)) * reciprocal(clearance);
  return {onto, depth, SMEARS ? 1 : half,
          Range::between(columns.low - PIXELS, columns.high + PIXELS, scan.columns),
          AXES == 3 ? Range::between(rows.low - PIXELS, rows.high + PIXELS, scan.rows) : Range{}};
}

#endif
