// The last pass of SSIM on volumes: the gradients, from the slopes that ssim.cu has filtered within
// each slice and that are now filtered along the depth.
//
// A thread streams down its line (ssim_depth.cuh). Bound by memory bandwidth.
#include "ssim/offset.cuh"
#include "ssim/ssim_depth.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    ssim_gradients(Depth p, const X* __restrict__ x, const Y* __restrict__ y,
                   const Mask* __restrict__ mask, MapPixel* __restrict__ map,
                   const Real* __restrict__ norms, const Real* __restrict__ slopes,
                   const Offsets* __restrict__ offsets, X* __restrict__ grad_x,
                   Y* __restrict__ grad_y, const Number* __restrict__ numbers) {
  p.terms.read(numbers);
  const Terms& t = p.terms;
  const Line line(p);
  if (!line.exists) return;
  Inputs in = t.inputs(line, x, y, mask, t.depth);
  in.offset_x = offsets[line.volume].x;
  in.offset_y = offsets[line.volume].y;
  const Weights weights = {line.of(mask, t.mask), line.of(map, t.map)};
  const Column<const Real> source = line.of(slopes, t.moments, t.margin_z);
  const Band& band = line.band;
  const Band scored = {t.margin_z, t.depth - t.margin_z};
  Factors factors;
  factors.set(t, norms, blockIdx.x / p.blocks_per_result);

  StreamFilter<SLOPES, RADIUS_Z> filter;
  for (int z = band.first_row - RADIUS_Z; z < band.end_row + RADIUS_Z; z += ROWS) {
    Cell loaded[ROWS] = {};
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const bool mirrored = REFLECT && !within(z + r, t.depth);
      const Real* first = &source[mirrored ? mirror(z + r, t.depth) : scored.nearest(z + r)];
#pragma unroll
      for (int n = 0; n < SLOPES; ++n) {
        loaded[r].v[n] = first[n * t.slope_gap];
      }
    }
    Inputs::Rows rows;
    in.load(z - RADIUS_Z, rows);
    Pair pixels[ROWS];
    in.prepare(z - RADIUS_Z, rows, pixels);

    Gradients gradients;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const int count = weight_at(z + r, t.depth, RADIUS_Z, t.margin_z);
#pragma unroll
      for (int n = 0; n < SLOPES; ++n) {
        loaded[r].v[n] = count ? loaded[r].v[n] * (REFLECT ? count : 1) : 0;
      }
      const int at = z - RADIUS_Z + r;
      const Real factor = fold_at(at, t.depth) * factors.slopes;
      const Real weight = L1 ? weights[band.nearest(at)] : 0;
      gradients.set(r, t, in, filter.push(t.taps_z, loaded[r]), factor, pixels[r], weight);
    }
    if (ZEROES) gradients.unmask(in.mask, z - RADIUS_Z, band);
    gradients.store_in(t, line.of(grad_x, t.grad_x), line.of(grad_y, t.grad_y), z - RADIUS_Z, band);
  }
}
