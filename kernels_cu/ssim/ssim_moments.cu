// The first pass of SSIM on volumes: the moments of the images, filtered along the depth. ssim.cu
// then takes each slice of those as it would a plane. This pass also sums the L1 term, and pools.
//
// A thread streams down its line (ssim_depth.cuh). Bound by memory bandwidth.
#include "ssim/offset.cuh"
#include "ssim/ssim_depth.cuh"

struct Shared {
  double warp_sums[WARP];
  Key keys[2][THREADS];
};

// Moments are summed across the lines of a volume, so all need the same offsets. Each block finds
// them from the same samples: a run of lines for each warp, spread evenly over the slice.
__device__ __forceinline__ Offsets volume_offsets(const Depth& p, Line line, const X* x, const Y* y,
                                                  const Mask* mask, Shared& shared) {
  const Terms& t = p.terms;
  const int64 pixels = int64(p.height) * p.width;
  line.move_to(p, pixels * (threadIdx.x / WARP) / (THREADS / WARP) + threadIdx.x % WARP);
  const Inputs in = t.inputs(line, x, y, mask, t.depth);
  return agree_on_offsets(in, t.scale_x, t.scale_y, 0, t.depth, 0, shared.keys);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    ssim_moments(Depth p, const X* __restrict__ x, const Y* __restrict__ y,
                 const Mask* __restrict__ mask, const Real* __restrict__ norms,
                 Real* __restrict__ pooled, Cell* __restrict__ moments,
                 Offsets* __restrict__ offsets, double* __restrict__ partials,
                 const Number* __restrict__ numbers) {
  p.terms.read(numbers);
  Shared& shared = shared_memory<Shared>();
  const Terms& t = p.terms;
  const Line line(p);
  const Offsets offset = volume_offsets(p, line, x, y, mask, shared);
  if (threadIdx.x == 0 && blockIdx.x % (p.blocks_per_band * p.bands) == 0) {
    offsets[line.volume] = offset;
  }

  Inputs in = t.inputs(line, x, y, mask, t.depth);
  in.offset_x = offset.x;
  in.offset_y = offset.y;
  const Weights weights = {line.of(mask, t.mask), {nullptr, 0}};
  const Column<Cell> out = line.of(moments, t.moments, t.margin_z);
  const Band& band = line.band;
  const Band scored = {max(band.first_row, t.margin_z), min(band.end_row, t.depth - t.margin_z)};
  Line cell = line;
  cell.row >>= Pool::HALVES_Y;
  cell.column >>= Pool::HALVES_X;
  const bool pools = PYRAMID && Pool::ends_cell(Pool::HALVES_Y, line.row, p.height) &&
                     Pool::ends_cell(Pool::HALVES_X, line.column, p.width);
  const Pool pool = {cell.of(pooled, t.pooled), pools, line.column > 0, line.row > 0};

  StreamFilter<4, RADIUS_Z> filter;
  Inputs::Rows next;
  in.load(band.first_row - RADIUS_Z, next);
  double distances = 0;
  for (int z = band.first_row - RADIUS_Z; line.exists && z < band.end_row + RADIUS_Z; z += ROWS) {
    Pair pixels[ROWS];
    in.prepare(z, next, pixels);
    in.load(z + ROWS, next);
    Cell filtered[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      filtered[r] = filter.push(t.taps_z, moments_of(pixels[r]));
    }
    if (scored.first_row < scored.end_row) store(out, z - RADIUS_Z, scored, filtered);
    if (L1 && !MAP) distances += sum_distances(in, weights, z, band, pixels);
    pool.step(t, in, z, band);
  }

  if (!L1 || MAP) return;
  const int result = blockIdx.x / p.blocks_per_result;
  Factors factors;
  factors.set(t, norms, result);
  const double sum = block_sum(distances, shared.warp_sums);
  const int64 partial = t.first_partial + result * t.partials_per_result;
  if (threadIdx.x == 0) {
    factors.store_part(t, 0, sum, false, partials + partial + blockIdx.x % p.blocks_per_result);
  }
}
