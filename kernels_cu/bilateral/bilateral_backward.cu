// The gradients of the joint bilateral filter, as one gather. With h = gy / W, and summed over x's
// channels, u_pq = w_pq (h_p (x_q - y_p) + h_q (x_p - y_q)), which is symmetric:
//
//   dx_p = sum_q w_pq h_q               dg_p = sum_q u_pq (g_q - g_p) / sigma_range^2
//   dsigma = sum over pairs {p, q} of u_pq (their distance along that sigma's axis)^2 / sigma^3
//
// A block owns a tile, as in the forward pass. It leaves a partial sum for each sigma, for which it
// takes each pair once, from its earlier pixel. So the planes behind an output add nothing to
// those, and a second launch may take them, and add to the images' gradients. Bound by reads of
// registers.
//
// Compile-time: those of bilateral_weights.cuh; X (the stored type); FOR_X, FOR_GUIDE, FOR_SPATIAL
// and FOR_RANGE (the gradients wanted). If x is the guide, dx + dg goes to x's gradient.
#include "bilateral/bilateral_weights.cuh"
#include "common/reduce.cuh"

constexpr bool FOR_SIGMAS = FOR_SPATIAL || FOR_RANGE;
constexpr bool NEEDS_U = FOR_GUIDE || FOR_SIGMAS;

// The sigmas' gradients along one axis need only the taps to the right.
constexpr bool ONE_SIDED = AXES == 1 && !FOR_X && !FOR_GUIDE;
constexpr int FIRST_X = ONE_SIDED ? 0 : -RADIUS_X;

// After the guide and x, a pixel holds h and h y. Without u, it needs only the guide and h.
constexpr int H_WORD = NEEDS_U ? X_WORD + GROUP : GUIDES;
constexpr int HY_WORD = NEEDS_U ? H_WORD + GROUP : 0;

// An output's sums: dx, then dg. There is always one, since an array cannot be empty.
constexpr int DG_SUM = FOR_X ? GROUP : 0;
constexpr int SUMS = FOR_X || FOR_GUIDE ? DG_SUM + FOR_GUIDE * GUIDES : 1;

struct BilateralBackward {
  Filter filter;
  Strides x, guide, mask, upstream, y, norm, grad_x, grad_guide;
  int64 partials_at[3];  // for z, y and x, among the spatial sigmas' sums of one call
  unsigned blocks_per_call;
};

// Adds a tap to an output's sums, and returns its u.
__device__ __forceinline__ Real add_tap(const Tap& tap, const Pixel& p, const Pixel& q,
                                        Real (&sums)[SUMS]) {
  Real u = -0.0;
#pragma unroll
  for (int c = 0; c < GROUP; ++c) {
    if constexpr (FOR_X) sums[c] = fma(tap.weight, q.words[H_WORD + c], sums[c]);
    if constexpr (NEEDS_U) {
      // The products are exact inside an fma, so these cancel no worse than x - y does.
      u += fma(p.words[H_WORD + c], q.words[X_WORD + c], -p.words[HY_WORD + c]);
      u += fma(q.words[H_WORD + c], p.words[X_WORD + c], -q.words[HY_WORD + c]);
    }
  }
  u *= tap.weight;
  if constexpr (FOR_GUIDE) {
#pragma unroll
    for (int c = 0; c < GUIDES; ++c) {
      sums[DG_SUM + c] = fma(u, tap.differences[c], sums[DG_SUM + c]);
    }
  }
  return u;
}

// Adds a row of the window. `moments` are the sums of u times each sigma's squared distance, to
// which a row that is COUNTED adds.
template <bool COUNTED>
__device__ __forceinline__ void add_row(const Weights& weights, const Pixel (&own)[RUN],
                                        const Pixel* run, int dz, int dy, Real (&sums)[RUN][SUMS],
                                        Real (&moments)[4]) {
  const Real row = weights.of_row(dz, dy);
  Real total = -0.0, along_x = -0.0, along_range = -0.0;
  const auto add = [&](int r, int dx, Real& column) {
    const Pixel q = run[r + dx];
    const Tap tap(weights, weights.of_tap(row, dx), own[r], q);
    const Real u = add_tap(tap, own[r], q, sums[r]);
    column += u;
    along_range = fma(u, tap.squared, along_range);
  };
  const auto count = [&](int dx, Real column) {
    total += column;
    if (dx) along_x = fma(column, Real(dx * dx), along_x);
  };

  if constexpr (RADIUS_X <= UNROLL) {
    // A pixel meets all its outputs at once, so that it is read from the registers least.
    Real columns[RADIUS_X + 1];
#pragma unroll
    for (int dx = 0; dx <= RADIUS_X; ++dx) {
      columns[dx] = -0.0;
    }
#pragma unroll
    for (int at = FIRST_X; at < RUN + RADIUS_X; ++at) {
#pragma unroll
      for (int r = 0; r < RUN; ++r) {
        const int dx = at - r;
        if (FIRST_X <= dx && dx <= RADIUS_X) add(r, dx, columns[max(dx, -dx)]);
      }
    }
#pragma unroll
    for (int dx = 0; dx <= RADIUS_X; ++dx) {
      count(dx, columns[dx]);
    }
  } else {
#pragma unroll(UNROLL)
    for (int dx = FIRST_X; dx <= RADIUS_X; ++dx) {
      Real column = -0.0;
#pragma unroll
      for (int r = 0; r < RUN; ++r) {
        add(r, dx, column);
      }
      count(dx, column);
    }
  }
  if constexpr (COUNTED) {
    // A pair within one row is seen from both its pixels.
    const Real share = dz || dy || ONE_SIDED ? 1 : 0.5;
    moments[0] = fma(total, Real(dz * dz), moments[0]);
    moments[1] = fma(total, Real(dy * dy), moments[1]);
    moments[2] = fma(share, along_x, moments[2]);
    moments[3] = fma(share, along_range, moments[3]);
  }
}

// A second launch adds what the first has left. It reads all before it stores, so the reads
// overlap.
template <typename T>
__device__ __forceinline__ Real with_first(Real value, const Image<T>& gradient, Index c,
                                           Point at) {
  return LAST_Z < 0 ? value + Real(gradient(c, at)) : value;
}

// Leaves the block's share of each sigma's gradient. `unit` is that of x in a pixel.
__device__ __forceinline__ void store_partials(const BilateralBackward& p, const Weights& weights,
                                               const Real (&moments)[4], Real unit,
                                               double* spatial_partials, double* range_partials) {
#pragma unroll
  for (int i = FOR_SPATIAL ? 3 - AXES : 3; i < (FOR_RANGE ? 4 : 3); ++i) {
    const double sum = block_sum(moments[i], shared_memory<double[4][WARP]>()[i]);
    if (threadIdx.x != 0) continue;
    const double sigma = weights.sigmas[i];
    const double scaled = i == 3 ? sigma * weights.scale : sigma;
    double* partials = i == 3 ? range_partials : spatial_partials + p.partials_at[i % 3];
    if (i < 3) partials += int64(blockIdx.x - blockIdx.x % p.blocks_per_call) * (AXES - 1);
    partials[blockIdx.x] = sum / (scaled * scaled) * unit / sigma;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    bilateral_backward(const BilateralBackward p, const X* __restrict__ x_batch,
                       const Guide* __restrict__ guide_batch, const bool* __restrict__ mask_batch,
                       const SpatialSigma* spatial, const RangeSigma* range,
                       const X* __restrict__ upstream_batch, const Real* __restrict__ y_batch,
                       const Real* __restrict__ norm_batch, X* __restrict__ grad_x_batch,
                       Guide* __restrict__ grad_guide_batch, double* spatial_partials,
                       double* range_partials) {
  const Place place(p.filter.grid);
  const Weights weights(p.filter, place.image, spatial, range);
  const Image x(x_batch, p.x, place.image);
  const Image guide(guide_batch, p.guide, place.image);
  const Image mask(mask_batch, p.mask, place.image);
  const Image upstream(upstream_batch, p.upstream, place.image);
  const Image y(y_batch, p.y, place.image);
  const Image norm(norm_batch, p.norm, place.image);
  // If x is the guide it is scaled, and then so are y and u.
  const Real x_scale = SELF ? weights.scale : 1;

  Real sums[RUN][SUMS] = {};
  Real moments[4] = {};
  const Real inverse = reciprocal(weights.sigmas[3] * weights.scale);
  const auto guide_gradient = [&](int r, int c) {
    return sums[r][(DG_SUM + c) % SUMS] * inverse * inverse * (SELF ? 1 : weights.scale);
  };

#pragma unroll 1
  for (Group group(p.filter); group.first < group.end; group.first += GROUP) {
    const auto load = [&](Point at, bool inside) {
      inside &= !is_hole(mask, at);
      Pixel pixel = {};
      weights.load_guide(pixel, guide, at, inside);
#pragma unroll
      for (int c = 0; c < GROUP; ++c) {
        const Real h = group.load(upstream, c, at, true) * norm(0, at);
        pixel.words[H_WORD + c] = inside ? h : 0;
        if constexpr (NEEDS_U) {
          const Real hy = h * (group.load(y, c, at, true) * x_scale);
          pixel.words[HY_WORD + c] = inside ? hy : 0;
          if (!SELF) pixel.words[X_WORD + c] = group.load(x, c, at, inside);
        }
      }
      return pixel;
    };
    Pixel own[RUN];
    walk_window(place, own, sums, load,
                [&](const Pixel* run, int dz, int dy, Real(&to)[RUN][SUMS]) {
                  if (FOR_SIGMAS && (dz > 0 || (dz == 0 && dy >= 0))) {
                    add_row<true>(weights, own, run, dz, dy, to, moments);
                  } else {
                    add_row<false>(weights, own, run, dz, dy, to, moments);
                  }
                });

    if constexpr (FOR_X) {
      const Image grad_x(grad_x_batch, p.grad_x, place.image);
      const auto take = [&](int r, int c) {
        const Real gradient = SELF ? sums[r][c] + guide_gradient(r, c) : sums[r][c];
        sums[r][c] = 0;
        return with_first(gradient, grad_x, min(group.first + c, group.end - 1), place.output(r));
      };
      store_runs<GROUP>(place, take, [&](Point at, int c, Real value) {
        if (!group.has(c)) return;
        grad_x(group.first + c, at) = is_hole(mask, at) ? upstream(group.first + c, at) : X(value);
      });
    }
  }

  if constexpr (FOR_GUIDE && !SELF) {
    const Image grad_guide(grad_guide_batch, p.grad_guide, place.image);
    const auto take = [&](int r, int c) {
      return with_first(guide_gradient(r, c), grad_guide, c, place.output(r));
    };
    store_runs<GUIDES>(place, take,
                       [&](Point at, int c, Real value) { grad_guide(c, at) = Guide(value); });
  }
  store_partials(p, weights, moments, reciprocal(x_scale), spatial_partials, range_partials);
}
