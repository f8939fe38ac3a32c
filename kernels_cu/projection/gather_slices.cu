// From sinograms to images, in 2D. It is the exact transpose of project.cu or, with SMEARS, the
// last step of filtered backprojection, as smear.cu is in 3D.
//
// A block owns a tile of RUN images (voxels.cuh), and takes one view for each warp at a time. Each
// warp first stages the columns in the tile's shadow, with the images side by side so that one wide
// load serves four. Then each thread gathers from all those views. Bound by loads of shared memory.
//
// Compile-time: SMEARS, WIDTH (the columns of a view that are staged at once), and what the header
// lists.
#include "projection/voxels.cuh"

constexpr int VIEWS = THREADS / WARP;

// For Joseph's method, the values are multiplied by the ray's length from plane to plane, and
// `distance` is how far the ray passes from a point in that point's plane.
struct alignas(16) Column {
  Real values[RUN];
  Affine distance;
};

// A tile's shadow in one view. A point's own shadow lies within `half` of where it lands.
struct Shadow {
  Affine onto, depth;
  Real half;
  Range columns;
};

struct Shared {
  Column columns[VIEWS][WIDTH];
  Shadow shadows[VIEWS];
};

__device__ __forceinline__ Shadow shadow_of(const View& view, const Vector& corner, int columns) {
  const Affine &onto = view.onto[COLUMN], &depth = view.depth;
  Real low = 1e30, high = -1e30, least_depth = 1e30, most_depth = -1e30;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Vector point = {corner[Y] + i / 2 * (TILE - 1), corner[X] + i % 2 * (TILE - 1)};
    const Real own_depth = DIVERGES ? depth(point) : 1,
               landing = onto(point) * reciprocal(own_depth);
    low = fmin(low, landing);
    high = fmax(high, landing);
    least_depth = fmin(least_depth, own_depth);
    most_depth = fmax(most_depth, own_depth);
  }
  // A ray gives weight to points within one voxel of it along x or along y.
  Real change = 0, nearer = 0;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) {
    change = fmax(change, magnitude(fma(-low, depth.slopes[axis], onto.slopes[axis])));
    change = fmax(change, magnitude(fma(-high, depth.slopes[axis], onto.slopes[axis])));
    nearer = fmax(nearer, magnitude(depth.slopes[axis]));
  }
  const Real clearance = fmax(least_depth, -most_depth) - nearer;
  if (clearance > 0) {
    const Real half = SMEARS ? 1 : change * reciprocal(clearance);
    return {onto, depth, half, Range::between(low - half, high + half, columns)};
  }
  // The tile reaches the source's own plane, so any ray may cross it.
  const Range all = {0, columns - 1};
  return SMEARS ? Shadow{onto, depth, 1, all} : Shadow{{}, {{}, 1}, 1e30, all};
}

__device__ __forceinline__ Column load_column(const Scan& scan, const View& view, int column,
                                              const Sinograms& sinograms, Index offset) {
  const Ray ray(view, column - centre_of(scan.columns), 0);
  const int main = ray.main_axis();
  const Real slope = ray.slope(main, 0);
  Column staged = {{}, {{main == Y ? slope : -1, main == X ? slope : -1}, ray.middle(main, 0)}};
  sinograms.add(SMEARS ? 1 : ray.step(main, scan.voxel), offset, staged.values);
  return staged;
}

__device__ __forceinline__ void add_view(const Scan& scan, const Shadow shadow,
                                         const Column* staged, const Vector& point,
                                         Real (&sums)[RUN]) {
  const Real nearness = DIVERGES ? reciprocal(shadow.depth(point)) : 1;
  if (SMEARS && !(nearness > 0)) return;
  const Real landing = shadow.onto(point) * nearness;
  const Range own = Range::between(landing - shadow.half, landing + shadow.half, scan.columns);
  const int last = min(own.last, shadow.columns.last);
#pragma unroll 1
  for (int c = max(own.first, shadow.columns.first); c <= last; ++c) {
    const Column column = staged[c - shadow.columns.first];
    const Real weight = SMEARS ? hat(c - centre_of(scan.columns) - landing) * nearness * nearness
                               : hat(column.distance(point));
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if (weight > 0) sums[i] = fma(weight, column.values[i], sums[i]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, sizeof(Real) == 4 ? 3 : 1)
    gather_slices(const ToVolume p, const View* __restrict__ views, const In* __restrict__ sinogram,
                  Out* __restrict__ volume) {
  const Scan& scan = p.scan;
  Shared& shared = shared_memory<Shared>();
  const Voxels voxels(scan);
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const Vector corner = {voxels.point[Y] - voxels.index[Y] % TILE,
                         voxels.point[X] - voxels.index[X] % TILE};
  Real sums[RUN] = {};
#pragma unroll 1
  for (int first_view = 0; first_view < scan.views; first_view += VIEWS) {
    const int v = min(first_view + warp, scan.views - 1);
    Shadow shadow = shadow_of(views[v], corner, scan.columns);
    const int last = v == first_view + warp ? shadow.columns.last : -1;
    // A shadow that is wider than the stage takes several turns.
    do {
      const int first = shadow.columns.first;
      shadow.columns.last = min(last, first + WIDTH - 1);
      if (lane == 0) shared.shadows[warp] = shadow;
#pragma unroll 1
      for (int c = first + lane; c <= shadow.columns.last; c += WARP) {
        const Sinograms sinograms(sinogram, scan.sinogram_item, voxels.item, scan.items);
        const Index offset = v * scan.view_stride + c * scan.column_stride;
        shared.columns[warp][c - first] = load_column(scan, views[v], c, sinograms, offset);
      }
      __syncthreads();
#pragma unroll 2
      for (int i = 0; i < VIEWS; ++i) {
        add_view(scan, shared.shadows[i], shared.columns[i], voxels.point, sums);
      }
      shadow.columns.first += WIDTH;
    } while (__syncthreads_or(shadow.columns.first <= last));
  }
  if (voxels.exist) voxels.store(scan, volume, sums);
}
