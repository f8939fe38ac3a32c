// The geometry of one view of a scan, which ops/projection/geometry.py works out.
//
// Points are in voxels from the volume's centre, along the axes (z,) y and x. Columns and rows are
// counted from the detector's centre.
//
// Compile-time: In and Out (the stored types), Real (the working type), Index (within one volume or
// sinogram), AXES (2 or 3), DIVERGES (whether rays leave a source, or are parallel), RUN (a
// thread's results), UPRIGHT (in 3D, whether the detector's rows are level and its columns
// vertical).
#ifndef CUPYOPS_VIEW_CUH
#define CUPYOPS_VIEW_CUH

#include "common/pixel.cuh"

constexpr int Y = AXES - 2, X = AXES - 1;
constexpr int ITEMS = UPRIGHT ? 1 : RUN;  // of the batch, in a thread's run

// Lengths within this ratio are a tie, so that rounding does not decide a ray's main axis at 45°.
constexpr Real TIE = sizeof(Real) == 4 ? 1 + 0x1p-20 : 1 + 0x1p-40;

using Vector = Real[AXES];

struct Affine {
  Vector slopes;
  Real constant;

  __device__ __forceinline__ Real operator()(const Vector& point) const {
    Real sum = constant;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      sum = fma(slopes[axis], point[axis], sum);
    }
    return sum;
  }
};

enum { COLUMN, ROW };

struct alignas(16) View {
  // The central ray, and how a ray's point moves from one column or row to the next. That point is
  // near the volume, which keeps the digits that a distant source would take.
  Vector point, direction, steps[AXES - 1];
  // A point lies on the ray of the column `onto[COLUMN](point) / depth(point)`, and likewise for
  // the row. The depth of parallel rays is 1.
  Affine onto[AXES - 1], depth;
};

// What a launch knows of the scan and of its arrays. In 2D a detector has one row.
struct Scan {
  int64 items;  // of the batch
  int64 volume_item, sinogram_item;
  Index volume_strides[AXES];
  Index view_stride, row_stride, column_stride;
  int32 shape[AXES];
  int32 views, rows, columns;
  Vector voxel;
};

__device__ __forceinline__ Real centre_of(int length) {
  return Real(0.5) * (length - 1);
}

// An array's entry for the main axis, and for the k-th of the others. An index that is not known at
// compile time would take the array out of its registers.
template <typename T>
__device__ __forceinline__ T along(const T (&values)[AXES], int main) {
  return main == X ? values[X] : main == Y ? values[Y] : values[0];
}

template <typename T>
__device__ __forceinline__ T across(const T (&values)[AXES], int main, int k) {
  return k < main ? values[k] : values[k + 1];
}

struct Ray {
  Vector point, direction;

  // Both directions of the projection must get the very same bits, to agree on the main axis.
  __device__ __forceinline__ Ray(const View& view, Real column, Real row) {
    const auto moved = [&](Real start, int axis) {
      start = fma(column, view.steps[COLUMN][axis], start);
      return AXES == 3 ? fma(row, view.steps[AXES - 2][axis], start) : start;
    };
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      point[axis] = moved(view.point[axis], axis);
      direction[axis] = DIVERGES ? moved(view.direction[axis], axis) : view.direction[axis];
    }
  }

  __device__ __forceinline__ int main_axis_in_plane() const {
    return magnitude(direction[X]) * TIE >= magnitude(direction[Y]) ? X : Y;
  }

  // The axis along which it runs fastest, or the later one in a tie.
  __device__ __forceinline__ int main_axis() const {
    const Real in_plane = fmax(magnitude(direction[X]), magnitude(direction[Y]));
    return AXES == 3 && in_plane * TIE < magnitude(direction[0]) ? 0 : main_axis_in_plane();
  }

  // The square of the direction's length in the user's units, over the axes from `first` on.
  __device__ __forceinline__ Real squared_length(const Vector& voxel, int first = 0) const {
    Real sum = -0.0;
#pragma unroll
    for (int axis = first; axis < AXES; ++axis) {
      sum = fma(direction[axis] * voxel[axis], direction[axis] * voxel[axis], sum);
    }
    return sum;
  }

  // Its length from one plane across the main axis to the next.
  __device__ __forceinline__ Real step(int main, const Vector& voxel) const {
    return sqrt(squared_length(voxel)) / magnitude(along(direction, main));
  }

  // How far it moves along the k-th other axis from plane to plane, and where it is on that axis in
  // the volume's central plane.
  __device__ __forceinline__ Real slope(int main, int k) const {
    return across(direction, main, k) / along(direction, main);
  }

  __device__ __forceinline__ Real middle(int main, int k) const {
    return fma(-along(point, main), slope(main, k), across(point, main, k));
  }
};

// Some of the indices of an axis, from `first` to `last`.
struct Range {
  int first, last;

  // Those of an axis of that length whose distance from its centre lies between two bounds. A bound
  // that is NaN does not count.
  static __device__ __forceinline__ Range between(Real low, Real high, int length) {
    const Real centre = centre_of(length);
    return {int(ceil(fmin(fmax(low + centre, Real(0)), Real(length)))),
            int(floor(fmax(fmin(high + centre, Real(length - 1)), Real(-1))))};
  }
};

// Bounds on a number t, which linear conditions narrow.
struct Bounds {
  Real low = -1e30, high = 1e30;

  // Keeps the t for which slope t + constant > 0.
  __device__ __forceinline__ void require(Real slope, Real constant) {
    const Real edge = -constant * reciprocal(slope);
    if (slope > 0) low = fmax(low, edge);
    if (slope < 0) high = fmin(high, edge);
    if (slope == 0 && constant <= 0) low = 1e30;
  }

  __device__ __forceinline__ Range on_axis(int length) const {
    return Range::between(low, high, length);
  }
};

// A thread's items of a batch. Those past its end repeat the last.
struct Items {
  const In* starts[ITEMS];

  __device__ __forceinline__ Items(const In* batch, int64 stride, int64 first, int64 items) {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      starts[i] = settled(batch + min(first + i, items - 1) * stride);
    }
  }

  // Adds the weighted element at an offset to each item's sum.
  __device__ __forceinline__ void add(Real weight, Index offset, Real* sums) const {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      sums[i] = fma(weight, Real(starts[i][offset]), sums[i]);
    }
  }

  // The same for a tap that may miss, and then is not read.
  __device__ __forceinline__ void add_if_positive(Real weight, Index offset, Real* sums) const {
    if (weight > 0) add(weight, offset, sums);
  }
};

// Stores a thread's results, as far as there is `room`.
__device__ __forceinline__ void store_run(Out* first, int64 stride, int64 room,
                                          const Real (&sums)[RUN]) {
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    if (i < room) first[i * stride] = Out(sums[i]);
  }
}

// The weight of linear interpolation at a distance from a sample. Beyond 1 it is negative.
__device__ __forceinline__ Real hat(Real distance) {
  return 1 - magnitude(distance);
}

// Takes a block's index apart, from the part that changes fastest.
struct Digits {
  unsigned rest = blockIdx.x;

  __device__ __forceinline__ int next(int length, int tile) {
    const unsigned tiles = (length + tile - 1) / tile;
    const int first = rest % tiles * tile;
    rest /= tiles;
    return first;
  }
};

#endif
