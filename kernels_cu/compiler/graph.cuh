// What the generated kernels of cupyops/compiler are written with: views of arrays, a thread's
// place, the borders of a convolution, and what a warp or a block does together.
//
// Compile-time: Real (the arithmetic and the stored type), Index.
#ifndef CUPYOPS_GRAPH_CUH
#define CUPYOPS_GRAPH_CUH

#include "common/block_total.cuh"
#include "common/divisor.cuh"

// An index in two parts: what follows from the thread's place and from rolled loops, and the rest,
// which is a constant once the other loops are unrolled. Kept apart, they give addresses that
// differ by constants, and only those does the compiler reliably merge into wide loads and stores.
struct Coordinate {
  Index moving;
  Index fixed;

  __device__ Coordinate(Index moving, Index fixed = 0) : moving(moving), fixed(fixed) {}
  __device__ void operator++() { ++moving; }
  __device__ operator Index() const { return moving + fixed; }
};

__device__ __forceinline__ Coordinate operator+(Coordinate a, Coordinate b) {
  return {a.moving + b.moving, a.fixed + b.fixed};
}

template <typename Integer>
__device__ __forceinline__ Coordinate operator+(Coordinate a, Integer b) {
  return {a.moving, a.fixed + Index(b)};
}

template <typename Integer>
__device__ __forceinline__ Coordinate operator+(Integer a, Coordinate b) {
  return b + a;
}

// A size that is an argument counts as moving, and so does its product with anything.
__device__ __forceinline__ Coordinate operator*(Coordinate a, Coordinate b) {
  return {a.moving * Index(b) + a.fixed * b.moving, a.fixed * b.fixed};
}

template <typename Integer>
__device__ __forceinline__ Coordinate operator*(Integer a, Coordinate b) {
  return Coordinate(0, a) * b;
}

template <typename Integer>
__device__ __forceinline__ Coordinate operator*(Coordinate a, Integer b) {
  return a * Coordinate(0, b);
}

__device__ __forceinline__ Coordinate operator-(Coordinate a, Coordinate b) {
  return a + -1 * b;
}

template <typename Integer>
__device__ __forceinline__ Coordinate operator-(Coordinate a, Integer b) {
  return a + -b;
}

template <typename Integer>
__device__ __forceinline__ Coordinate operator-(Integer a, Coordinate b) {
  return a + -1 * b;
}

__device__ __forceinline__ int operator/(int n, const Divisor& divisor) {
  return divisor.quotient(n);
}

__device__ __forceinline__ int operator%(int n, const Divisor& divisor) {
  return divisor.take(n);
}

// Divides n in place, and returns the remainder.
template <typename By>
__device__ __forceinline__ Index take(Index& n, const By& divisor) {
  const Index remainder = n % divisor;
  n = n / divisor;
  return remainder;
}

// An array that lies `start` elements into aligned memory.
template <typename T, int AXES>
struct View {
  T* memory;
  Coordinate start_and_strides[1 + AXES];

  template <typename... Indices>
  __device__ __forceinline__ T& operator()(Indices... index) const {
    const Coordinate* stride = start_and_strides;
    Coordinate offset = *stride;
    ((offset = offset + *++stride * index), ...);
    return (aligned(memory) + offset.moving)[offset.fixed];
  }
};

template <typename T, typename... Sizes>
__device__ __forceinline__ View<T, sizeof...(Sizes) - 1> view(T* memory, Sizes... sizes) {
  return {memory, {Coordinate(0) + sizes...}};
}

__device__ __forceinline__ Index thread_of(Index block) {
  return block * blockDim.x + threadIdx.x;
}

template <int AXES>
struct Point {
  Index coordinates[AXES];

  __device__ Index operator[](int axis) const { return coordinates[axis]; }
};

// The nth of the points of `shape` that lie outside the box from `start` up to `stop`. They are
// counted slab by slab: slab a is inside the box on the axes before a, and outside it on a.
template <int AXES>
__device__ __forceinline__ Point<AXES> border_point(Index n, const Point<AXES> shape,
                                                    const Point<AXES> start,
                                                    const Point<AXES> stop) {
  Point<AXES> point = {};
#pragma unroll
  for (int slab = 0; slab < AXES; ++slab) {
    Index sides[AXES];
    Index size = 1;
#pragma unroll
    for (int a = 0; a < AXES; ++a) {
      const Index inside = stop[a] - start[a];
      sides[a] = a < slab ? inside : a == slab ? shape[a] - inside : shape[a];
      size *= sides[a];
    }
    if (n >= 0 && n < size) {
      Index rest = n;
#pragma unroll
      for (int a = AXES - 1; a >= 0; --a) {
        const Index i = rest % sides[a];
        rest /= sides[a];
        const bool after = a == slab && i >= start[a];
        point.coordinates[a] = i + (a < slab ? start[a] : after ? stop[a] - start[a] : 0);
      }
    }
    n -= size;
  }
  return point;
}

// Whether 0 <= i < n, in one comparison.
__device__ __forceinline__ bool within(Index i, Index n) {
  return sizeof(Index) == 4 ? unsigned(i) < unsigned(n) : i >= 0 && i < n;
}

__device__ __forceinline__ Index clamp(Index i, Index n) {
  return min(max(i, Index(0)), n - 1);
}

// For i from -n up to 2n.
__device__ __forceinline__ Index wrap(Index i, Index n) {
  return i < 0 ? i + n : i < n ? i : i - n;
}

// For i within one reflection of the array. With `repeats_edge`, -1 is 0, and otherwise 1.
__device__ __forceinline__ Index mirror(Index i, Index n, Index repeats_edge) {
  return i < 0 ? -i - repeats_edge : i < n ? i : 2 * n - 2 + repeats_edge - i;
}

__device__ __forceinline__ Index side(Index i, Index n) {
  return i == 0 ? 0 : i == n - 1 ? 2 : 1;
}

template <int LENGTH>
struct Runs {
  Real* starts[WARP];
  Real values[WARP * LENGTH];
};

// Stores each lane's run from its `start` on. The warp first deals the runs out again, so that
// neighbouring lanes store neighbouring elements: a store that fills only parts of 32-byte sectors
// takes three times as long. Every lane must call it.
template <int LENGTH>
__device__ __forceinline__ void store_runs(Real& start, const Real* run) {
  Runs<LENGTH>& runs = (&shared_memory<Runs<LENGTH>>())[threadIdx.x / WARP];
  const int lane = threadIdx.x % WARP;
  runs.starts[lane] = &start;
#pragma unroll
  for (int i = 0; i < LENGTH; ++i) {
    runs.values[lane * LENGTH + i] = run[i];
  }
  __syncwarp();
#pragma unroll
  for (int i = lane; i < lane + WARP * LENGTH; i += WARP) {
    settled(runs.starts[i / LENGTH])[i % LENGTH] = runs.values[i];
  }
  __syncwarp();
}

// Stores the block's total of each sum, `stride` elements apart. It takes over the block's shared
// memory. Every thread must call it.
template <int COUNT>
__device__ __forceinline__ void store_sums(Real* parts, Index stride, const Real (&sums)[COUNT]) {
  double* const warp_sums = &shared_memory<double>();
  const int warps = blockDim.x / WARP;
  __syncthreads();
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    const double sum = team_sum(sums[k], WARP);
    if (threadIdx.x % WARP == 0) warp_sums[k * warps + threadIdx.x / WARP] = sum;
  }
  __syncthreads();
  for (int k = threadIdx.x; k < COUNT; k += blockDim.x) {
    double sum = 0;
    for (int warp = 0; warp < warps; ++warp) {
      sum += warp_sums[k * warps + warp];
    }
    parts[k * stride] = sum;
  }
}

#endif
