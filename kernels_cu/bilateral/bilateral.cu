// The joint bilateral filter: y_p = sum_q w_pq x_q / W_p, where W_p = sum_q w_pq.
//
// A block owns a tile of one image, and walks the window over it once for each group of x's
// channels; see window.cuh. For a backward pass it also saves 1 / W, and y in the working type if
// that is not x's. Bound by the unit that computes exponentials: one for each tap.
//
// Compile-time: those of bilateral_weights.cuh; X (the stored type).
#include "bilateral/bilateral_weights.cuh"

struct Bilateral {
  Filter filter;
  Strides x, guide, mask, y, norm;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    bilateral(const Bilateral p, const X* __restrict__ x_batch,
              const Guide* __restrict__ guide_batch, const bool* __restrict__ mask_batch,
              const SpatialSigma* spatial, const RangeSigma* range, X* __restrict__ y_batch,
              Real* __restrict__ exact_batch, Real* __restrict__ norm_batch) {
  const Place place(p.filter.grid);
  const Weights weights(p.filter, place.image, spatial, range);
  const Image x(x_batch, p.x, place.image);
  const Image guide(guide_batch, p.guide, place.image);
  const Image mask(mask_batch, p.mask, place.image);

#pragma unroll 1
  for (Group group(p.filter); group.first < group.end; group.first += GROUP) {
    const auto load = [&](Point at, bool inside) {
      inside &= !is_hole(mask, at);
      Pixel pixel = {};
      weights.load_guide(pixel, guide, at, inside);
#pragma unroll
      for (int c = 0; c < GROUP; ++c) {
        if (!SELF) pixel.words[X_WORD + c] = group.load(x, c, at, inside);
      }
      return pixel;
    };

    // The sums of w x, and then W. If x is the guide, its differences are summed in its place,
    // which is more accurate and costs nothing.
    Pixel own[RUN];
    Real sums[RUN][GROUP + 1] = {};
    const auto add_row = [&](const Pixel* run, int dz, int dy, Real(&to)[RUN][GROUP + 1]) {
      const Real row = weights.of_row(dz, dy);
#pragma unroll(UNROLL)
      for (int dx = -RADIUS_X; dx <= RADIUS_X; ++dx) {
#pragma unroll
        for (int r = 0; r < RUN; ++r) {
          const Pixel q = run[r + dx];
          const Tap tap(weights, weights.of_tap(row, dx), own[r], q);
#pragma unroll
          for (int c = 0; c < GROUP; ++c) {
            const Real value = SELF ? tap.differences[c % GUIDES] : q.words[X_WORD + c];
            to[r][c] = fma(tap.weight, value, to[r][c]);
          }
          to[r][GROUP] += tap.weight;
        }
      }
    };
    walk_window(place, own, sums, load, add_row);

    const Real unscale = reciprocal(weights.scale);
    const auto filtered = [&](int r, int c) {
      const Real mean = sums[r][c] / sums[r][GROUP];
      return SELF ? (own[r].words[c] + mean) * unscale : mean;
    };
    store_runs<GROUP>(place, filtered, [&](Point at, int c, Real value) {
      if (!group.has(c)) return;
      if (is_hole(mask, at)) value = Real(x(group.first + c, at));
      Image(y_batch, p.y, place.image)(group.first + c, at) = rounded<X>(value);
      if (exact_batch) Image(exact_batch, p.y, place.image)(group.first + c, at) = value;
    });
    if (norm_batch && group.first == 0) {
      const Image norm(norm_batch, p.norm, place.image);
      store_runs<1>(
          place, [&](int r, int) { return reciprocal(sums[r][GROUP]); },
          [&](Point at, int, Real value) { norm(0, at) = is_hole(mask, at) ? 1 : value; });
    }
  }
}
