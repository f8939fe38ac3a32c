// The matrix that resizes one axis, an entry at a time. ops/resize/weights.py is its definition.
//
// It is in float64, in the definition's order, and with no product fused into a sum. Otherwise a
// tap on the edge of a window could move, and bytes would not be Pillow's.
//
// Compile-time: Real (the weights' type; int32 for Pillow's fixed point), MODE, ANTIALIAS,
// MIRRORS, TRANSPOSED.
#ifndef CUPYOPS_RESAMPLE_AXIS_CUH
#define CUPYOPS_RESAMPLE_AXIS_CUH

#include "common/pixel.cuh"

enum Mode { BOX, BILINEAR, HAMMING, BICUBIC, LANCZOS, AREA, NEAREST, FLOOR, FLOOR_CENTRE };

constexpr bool FIXED_POINT = Real(0.5) == 0;
constexpr int FRACTION_BITS = 22;

// In plain interpolation a tap outside the image reads its edge. Otherwise it is dropped, and the
// rest add up to 1. With MIRRORS it reads the mirror image in either case.
[[maybe_unused]] constexpr bool PLAIN = MODE < AREA && !ANTIALIAS;
[[maybe_unused]] constexpr bool NORMALISES = MODE <= AREA && !PLAIN;
[[maybe_unused]] constexpr int PLAIN_TAPS = MODE == BICUBIC ? 4 : MODE == BILINEAR ? 2 : 1;

// A sum of weighted pixels before its first, and after its last. Fixed point rounds it to a byte.
[[maybe_unused]] constexpr Real EMPTY_SUM = FIXED_POINT ? 1 << (FRACTION_BITS - 1) : 0;

__device__ __forceinline__ Real finished(Real sum) {
  return FIXED_POINT ? max(min(int(sum) >> FRACTION_BITS, 255), 0) : sum;
}

// A weight of 0 is skipped, not multiplied, so that a NaN spoils only the windows that hold it.
__device__ __forceinline__ bool skipped(Real weight) {
  return !FIXED_POINT && weight == 0;
}

__device__ __forceinline__ Real stored_weight(double weight) {
  return FIXED_POINT ? Real(weight * (1 << FRACTION_BITS) + (weight < 0 ? -0.5 : 0.5)) : weight;
}

__device__ __forceinline__ double sinc(double x) {
  const double angle = 3.141592653589793 * x;
  return x == 0 ? 1 : sin(angle) / angle;
}

__device__ __forceinline__ double filter(double x) {
  const double d = fabs(x);
  if constexpr (MODE == BOX) return x > -0.5 && x <= 0.5;
  if constexpr (MODE == BILINEAR) return d < 1 ? 1 - d : 0;
  if constexpr (MODE == LANCZOS) return d < 3 ? __dmul_rn(sinc(x), sinc(x / 3)) : 0;
  if constexpr (MODE == HAMMING) {
    const double window = 0.54f + __dmul_rn(0.46f, cos(3.141592653589793 * x));
    return x == 0 ? 1 : d < 1 ? __dmul_rn(sinc(x), window) : 0;
  }
  constexpr double A = ANTIALIAS ? -0.5 : -0.75;
  const double near = __dmul_rn((__dmul_rn(A + 2, d) - (A + 3)) * d, d) + 1;
  const double far = __dmul_rn(__dmul_rn(__dmul_rn(d - 5, d) + 8, d) - 4, A);
  return d < 1 ? near : d < 2 ? far : 0;
}

// The greatest power of two that is at most v.
__device__ __forceinline__ double binade(double v) {
  return __longlong_as_double(__double_as_longlong(v) & 0x7ff0000000000000);
}

// The whole part of step / 2 + step + ... + step, with `count` steps and each sum rounded.
__device__ __forceinline__ int after_steps(int count, double step) {
  const double product = (count + 0.5) * step;
  const double drift = (count + 2.0) * product * 0x1p-52;
  if (int(product - drift) == int(product + drift)) return int(product);
  double sum = step / 2;
#pragma unroll 1
  while (count > 0) {
    const double before = binade(sum);
    sum += step;
    --count;
    if (binade(sum) != before) continue;
    // From here up to the next power of two, every sum is rounded alike.
    const double gain = (sum + step) - sum;
    const int jumps = min(count, int(float(2 * before - sum) * reciprocal(float(gain)) * 0.9999f));
    sum += jumps * gain;
    count -= jumps;
  }
  return int(sum);
}

// The samples from `first` up to, but not including, `end`.
struct Range {
  int32 first;
  int32 end;
};

// The old samples under a new one.
struct Window : Range {
  double centre;
  Range taps;  // before they were moved into the image
};

struct Axis {
  double step;     // between new samples, in old ones
  double pace;     // 1 / step
  double support;  // half a window
  double shrink;   // 1 / the filter's stretch
  int32 length;    // the old one
  int32 resized;
  int32 corners;
  int32 first_output;  // of a tile, among the whole axis's
  int32 first_input;

  __device__ __forceinline__ double centre_of(int i) const {
    return corners ? __dmul_rn(i, step) + 0.5 : __dmul_rn(i + 0.5, step);
  }

  __device__ __forceinline__ Range taps_around(double centre) const {
    const int first = __double2int_rd(centre - support + 0.5);
    return {first, PLAIN ? first + PLAIN_TAPS : __double2int_rd(centre + support + 0.5)};
  }

  // No window starts after this. The last one may reach back through the mirror.
  __device__ __forceinline__ int last_start() const {
    if constexpr (!MIRRORS) return length - 1;
    return min(max(2 * length - taps_around(centre_of(resized - 1)).end, 0), length - 1);
  }

  __device__ __forceinline__ Window window(int i) const {
    const double centre = centre_of(i);
    if constexpr (MODE == AREA) {
      const int64 end = (int64(i + 1) * length + resized - 1) / resized;
      return {{int(int64(i) * length / resized), int(end)}};
    } else if constexpr (MODE > AREA) {
      const int torchs = (float(i) + (MODE == FLOOR ? 0 : 0.5f)) * float(step);
      const int j = MODE != NEAREST ? torchs : corners ? int(centre) : after_steps(i, step);
      return {{min(j, length - 1), min(j, length - 1) + 1}};
    } else {
      const Range taps = taps_around(centre);
      return {{min(max(taps.first, 0), last_start()), max(min(taps.end, length), 1)}, centre, taps};
    }
  }

  // The weight of an old sample j in a window that holds it. It is yet to be normalised.
  __device__ __forceinline__ double weight(const Window& w, int j) const {
    if constexpr (MODE >= AREA) return 1;
    if constexpr (MIRRORS) return mirrored_weight(w, j);
    if constexpr (!PLAIN) return filter(__dmul_rn(j - w.centre + 0.5, shrink));
    const int end = j == length - 1 ? w.taps.end : j + 1;
    double sum = 0;
#pragma unroll 1
    for (int tap = j == 0 ? w.taps.first : max(j, w.taps.first); tap < end; ++tap) {
      sum += filter(tap - w.centre + 0.5);
    }
    return sum;
  }

  // The taps that read j lie on both sides of each multiple of twice the length.
  __device__ __forceinline__ double mirrored_weight(const Window& w, int j) const {
    const int period = 2 * length;
    double sum = 0;
#pragma unroll 1
    for (int64 mirror = w.taps.first / period * period - period; mirror - j <= w.taps.end;
         mirror += period) {
      for (int side = 0; side < 2; ++side) {
        const int64 tap = side ? mirror + j : mirror - 1 - j;
        if (w.taps.first <= tap && tap < w.taps.end)
          sum += filter(__dmul_rn(tap - w.centre + 0.5, shrink));
      }
    }
    return sum;
  }

  // The first new sample whose window ends after j, or with AFTER whose window starts after j.
  // A formula gives it, unless that is so near a tie that rounding decides. Then a search gallops
  // from there.
  template <bool AFTER>
  __device__ __forceinline__ int first_reaching(int j) const {
    if (AFTER ? j >= last_start() : j == 0) return AFTER ? resized : 0;
    const double centre = j + (AFTER ? 0.5 + support : 0.5 - support);
    const double lead = MODE == AREA ? !AFTER : MODE == FLOOR ? 0 : 0.5;
    const double exact = corners ? (centre - 0.5) * pace : centre * pace - lead;
    const double guess = fmin(fmax(exact, -0.5), resized - 0.5), doubt = resized * 0x1p-21;
    const int below = __double2int_rd(guess - doubt);
    if (below == __double2int_rd(guess + doubt)) return below + 1;

    int low = -1, high = resized, probe = min(max(below + 1, 0), resized - 1);
#pragma unroll 1
    for (int reach = 1; high - low > 1; reach = min(2 * reach, resized)) {
      const Window w = window(probe);
      const bool reaches = AFTER ? w.first > j : w.end > j;
      (reaches ? high : low) = probe;
      probe += reaches ? -reach : reach;
      if (probe <= low || probe >= high) probe = (low + high) / 2;
    }
    return high;
  }

  // The inputs under an output. The outputs are the new samples or, transposed, the old ones.
  __device__ __forceinline__ Range inputs(int output) const {
    if (TRANSPOSED) return {first_reaching<false>(output), first_reaching<true>(output)};
    const Window w = window(output + first_output);
    return {w.first - first_input, w.end - first_input};
  }
};

#endif
