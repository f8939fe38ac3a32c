// From sinograms to a batch of images, or to the slices of a volume in an upright scan. It is the
// exact transpose of project.cu or, with SMEARS, the last step of filtered backprojection: a voxel
// takes a linear sample of each view where its own ray lands, over the square of its depth.
//
// A block owns a tile of RUN slices (voxels.cuh), and takes one view for each warp at a time. Each
// warp first stages the pixels in the tile's shadow. Then each thread gathers from all those views.
// Bound by loads of shared memory in 2D, and by instruction issue in 3D.
//
// Compile-time: WIDTH (the columns of a view that are staged at once), and what the header lists.
#include "projection/staged_column.cuh"

constexpr int VIEWS = THREADS / WARP;
constexpr int BLOCKS = sizeof(Real) == 8 ? 1 : AXES == 2 ? 4 : 3;  // on a multiprocessor

// The part of a shadow that is staged. In 3D, the ray of its first row starts at the height `start`
// and has `climb` in its direction. The next rows add `row_step`.
struct alignas(16) Part {
  Shadow shadow;
  Real start, climb, row_step;
  Planar onto_row;  // as the view's, for the first slice
  Real row_per_slice;
};

struct Shared {
  Column columns[VIEWS][WIDTH];
  Part parts[VIEWS];
};

__device__ __forceinline__ void add_view(const Scan& scan, const Part& part, const Column* staged,
                                         const Vector& point, Real (&sums)[RUN]) {
  const Shadow shadow = part.shadow;
  const Real nearness = DIVERGES ? reciprocal(shadow.depth(point)) : 1;
  if (SMEARS && !(nearness > 0)) return;
  const Real landing = shadow.onto(point) * nearness;
  const Range own = Range::between(landing - shadow.half, landing + shadow.half, scan.columns);
  const int last = min(own.last, shadow.columns.last);
#pragma unroll 1
  for (int c = max(own.first, shadow.columns.first); c <= last; ++c) {
    const Column& column = staged[c - shadow.columns.first];
    const Real weight = SMEARS ? hat(c - centre_of(scan.columns) - landing) * nearness * nearness
                               : hat(column.distance(point));
#if AXES == 2
    add_images(column, weight, sums);
#else
    if (!(weight > 0)) continue;
    const int count = shadow.rows.last + 1 - shadow.rows.first;
    if (SMEARS) {
      const Real first =
          fma(part.onto_row(point), nearness, centre_of(scan.rows) - shadow.rows.first);
      add_samples(column.values, count, first, part.row_per_slice * nearness, weight, sums);
    } else {
      const Real travel = column.travel(point);
      const Real rise = DIVERGES ? fma(travel, part.row_step, part.row_step) : part.row_step;
      add_rays(column.values, count, fma(travel, part.climb, part.start), rise, weight, sums);
    }
#endif
  }
}

__device__ __forceinline__ Part part_of(const Scan& scan, const View& view, const Shadow& shadow,
                                        const Vector& corner) {
  const Ray ray(view, 0, shadow.rows.first - centre_of(scan.rows));
  const Affine& onto = view.onto[AXES - 2];
  return {shadow,
          ray.point[0] - corner[0],
          ray.direction[0],
          view.steps[AXES - 2][0],
          {onto.slopes[Y], onto.slopes[X], fma(onto.slopes[0], corner[0], onto.constant)},
          onto.slopes[0]};
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    gather_slices(const ToVolume p, const View* __restrict__ views, const In* __restrict__ sinogram,
                  Out* __restrict__ volume) {
  const Scan& scan = p.scan;
  Shared& shared = shared_memory<Shared>();
  const Voxels voxels(scan);
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  Vector corner = {voxels.point[0]};
  corner[Y] = voxels.point[Y] - voxels.index[Y] % TILE;
  corner[X] = voxels.point[X] - voxels.index[X] % TILE;
  Real sums[RUN] = {};
#pragma unroll 1
  for (int first_view = 0; first_view < scan.views; first_view += VIEWS) {
    const int v = min(first_view + warp, scan.views - 1);
    Shadow shadow = shadow_of(scan, views[v], corner);
    const Range columns = shadow.columns;
    const int last_row = v == first_view + warp ? shadow.rows.last : -1;
    // A shadow that is larger than the stage takes several turns.
    do {
      const int first = shadow.columns.first;
      shadow.rows.last = min(last_row, shadow.rows.first + HEIGHT - 1);
      shadow.columns.last =
          shadow.rows.first <= last_row ? min(columns.last, first + WIDTH - 1) : -1;
      if (lane == 0) shared.parts[warp] = part_of(scan, views[v], shadow, corner);
#pragma unroll 1
      for (int c = first + lane; c <= shadow.columns.last; c += WARP) {
        const Items sinograms(sinogram, scan.sinogram_item, voxels.item, scan.items);
        const Index offset = v * scan.view_stride + c * scan.column_stride;
        stage(shared.columns[warp][c - first], scan, views[v], c, shadow.rows, sinograms, offset);
      }
      __syncthreads();
#pragma unroll(AXES == 2 ? 2 : 1)
      for (int i = 0; i < VIEWS; ++i) {
        add_view(scan, shared.parts[i], shared.columns[i], voxels.point, sums);
      }
      const bool is_last = first + WIDTH > columns.last;
      shadow.columns.first = is_last ? columns.first : first + WIDTH;
      shadow.rows.first += is_last ? HEIGHT : 0;
    } while (__syncthreads_or(shadow.rows.first <= last_row));
  }
  if (voxels.exist) voxels.store(scan, volume, sums);
}
