// The two halves of a symmetric separable filter over up to four signals at once.
//
// Both scatter: a sample is read once and added to every sum that it belongs to.
//
// Compile-time: Real.
#ifndef CUPYOPS_SEPARABLE_CUH
#define CUPYOPS_SEPARABLE_CUH

// The signals at one pixel, sized for one 16-byte access to shared memory in float32.
struct alignas(16) Cell {
  Real v[4];
};

// Half of the window, from its edge to its centre.
template <int RADIUS>
struct Taps {
  Real half[RADIUS + 1];

  __device__ Real operator[](int k) const { return half[k <= RADIUS ? k : 2 * RADIUS - k]; }
};

// Filters a stream of samples, such as a column from top to bottom. The unfinished sums stay in
// registers, and each moves up one place in the instruction that updates it.
template <int SIGNALS, int RADIUS>
struct StreamFilter {
  static constexpr int WINDOW = 2 * RADIUS + 1;
  Real pending[WINDOW - 1][SIGNALS] = {};

  // Takes sample i and returns the sum centred on sample i - RADIUS.
  __device__ __forceinline__ Cell push(const Taps<RADIUS>& taps, const Cell& in) {
    Cell out = {};
#pragma unroll
    for (int n = 0; n < SIGNALS; ++n) {
      out.v[n] = fma(taps[0], in.v[n], pending[0][n]);
#pragma unroll
      for (int k = 1; k < WINDOW - 1; ++k) {
        pending[k - 1][n] = fma(taps[k], in.v[n], pending[k][n]);
      }
      pending[WINDOW - 2][n] = taps[WINDOW - 1] * in.v[n];
    }
    return out;
  }

  // Becomes what it would be after a whole window of the same sample, at the cost of one.
  __device__ __forceinline__ void fill(const Taps<RADIUS>& taps, const Cell& in) {
#pragma unroll
    for (int n = 0; n < SIGNALS; ++n) {
      pending[WINDOW - 2][n] = taps[WINDOW - 1] * in.v[n];
#pragma unroll
      for (int k = WINDOW - 2; k > 0; --k) {
        pending[k - 1][n] = fma(taps[k], in.v[n], pending[k][n]);
      }
    }
  }

  // Takes a sample of 0, which needs no arithmetic.
  __device__ __forceinline__ Cell drain() {
    Cell out = {};
#pragma unroll
    for (int n = 0; n < SIGNALS; ++n) {
      out.v[n] = pending[0][n];
#pragma unroll
      for (int k = 1; k < WINDOW; ++k) {
        pending[k - 1][n] = k < WINDOW - 1 ? pending[k][n] : 0;
      }
    }
    return out;
  }
};

template <int SIGNALS>
struct StreamFilter<SIGNALS, 0> {
  __device__ __forceinline__ Cell push(const Taps<0>&, const Cell& in) { return in; }
  __device__ __forceinline__ void fill(const Taps<0>&, const Cell&) {}
  __device__ __forceinline__ Cell drain() { return {}; }
};

// sums[j] = start + the sum of sample(j + k) * taps[k], for a run of LENGTH neighbouring windows.
// A start of -0.0 costs nothing, because adding it changes no number.
template <int SIGNALS, int RADIUS, int LENGTH, typename Sample>
__device__ __forceinline__ void filter_run(const Taps<RADIUS>& taps, Sample sample,
                                           const Cell& start, Cell (&sums)[LENGTH]) {
  constexpr int WINDOW = 2 * RADIUS + 1;
#pragma unroll
  for (int i = 0; i < LENGTH + WINDOW - 1; ++i) {
    const Cell in = sample(i);
#pragma unroll
    for (int j = 0; j < LENGTH; ++j) {
      if (j == i) sums[j] = start;
      if (j <= i && i < j + WINDOW) {
#pragma unroll
        for (int n = 0; n < SIGNALS; ++n) {
          sums[j].v[n] = fma(taps[i - j], in.v[n], sums[j].v[n]);
        }
      }
    }
  }
}

#endif
