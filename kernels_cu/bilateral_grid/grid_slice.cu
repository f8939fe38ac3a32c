// A bilateral grid's result: each pixel reads an affine map from the grid, and applies it. With
// BACKWARD it gives the gradients of the image and of the guide instead.
//
// A block copies the nodes around its cell (cell.cuh) to shared memory, where one load gives a
// coefficient at all four corners. Bound by those loads, of which a pixel has two for each
// coefficient.
//
// Compile-time: Node and Result (the stored types), BACKWARD, and what the header lists.
#include "bilateral_grid/cell.cuh"

// Odd, so that neighbouring levels lie in different banks.
constexpr int PITCH = COEFFICIENTS | 1;

struct NodeStrides {
  int64 grid, coefficient, level, row, column;
};

struct GridSlice {
  Cover cover;
  NodeStrides nodes;
  Strides result;  // or its upstream gradient
  Strides grad_x, grad_guide;
};

__device__ __forceinline__ void load_nodes(const GridSlice& p, const Share& share, const Node* grid,
                                           Corners* table) {
  const NodeStrides& s = p.nodes;
  for (int i = threadIdx.x; i < p.cover.levels * COEFFICIENTS * CORNERS; i += THREADS) {
    const int corner = i % CORNERS, m = i / CORNERS % COEFFICIENTS;
    const int level = i / CORNERS / COEFFICIENTS;
    const int row = min(share.rows.cell + corner / 2, p.cover.rows.nodes - 1);
    const int column = min(share.columns.cell + corner % 2, p.cover.columns.nodes - 1);
    const int64 at =
        share.grid * s.grid + m * s.coefficient + level * s.level + row * s.row + column * s.column;
    table[level * PITCH + m].v[corner] = Real(grid[at]);
  }
}

__device__ __forceinline__ Real dot(const Corners values, const Corners& weights) {
  Real sum = -0.0;
#pragma unroll
  for (int corner = 0; corner < CORNERS; ++corner) {
    sum = fma(values.v[corner], weights.v[corner], sum);
  }
  return sum;
}

// A pixel's affine map, and how that changes from one level to the next.
struct Map {
  Real values[OUTPUTS][INPUTS + 1];
  Real slopes[OUTPUTS][INPUTS + 1];

  __device__ __forceinline__ Map(const Pixel& pixel, int levels, const Corners* table) {
    const Depth depth(pixel.guide(), levels);
    const Corners weights = corner_weights(pixel.down, pixel.across);
    const Corners* lower = table + depth.level * PITCH;
    const Corners* upper = levels > 1 ? lower + PITCH : lower;
#pragma unroll
    for (int m = 0; m < COEFFICIENTS; ++m) {
      const Real low = dot(lower[m], weights);
      const Real slope = slopes[m / (INPUTS + 1)][m % (INPUTS + 1)] = dot(upper[m], weights) - low;
      values[m / (INPUTS + 1)][m % (INPUTS + 1)] = fma(depth.up, slope, low);
    }
  }
};

__device__ __forceinline__ Real apply(const Real (&row)[INPUTS + 1], const Pixel& pixel) {
  Real sum = row[INPUTS];
#pragma unroll
  for (int c = 0; c < INPUTS; ++c) {
    sum = fma(row[c], pixel.colour[c], sum);
  }
  return sum;
}

// Either gradient may be null.
__device__ __forceinline__ void store_gradients(const GridSlice& p, const Pixel& pixel,
                                                const Map& map, const Real (&upstream)[OUTPUTS],
                                                X* grad_x, Guide* grad_guide) {
  Real by_level = 0;
#pragma unroll
  for (int k = 0; k < OUTPUTS; ++k) {
    by_level = fma(upstream[k], apply(map.slopes[k], pixel), by_level);
  }
  const bool is_clamped = pixel.guide() <= 0 || pixel.guide() >= 1;
  const Real by_guide = is_clamped ? 0 : by_level * (p.cover.levels - 1);
  if (GUIDED && grad_guide) grad_guide[pixel.at(p.grad_guide)] = Guide(by_guide);
  if (!grad_x) return;
  grad_x += pixel.at(p.grad_x);
#pragma unroll
  for (int c = 0; c < INPUTS; ++c) {
    Real sum = GUIDED ? 0 : guide_weight(c) * by_guide;
#pragma unroll
    for (int k = 0; k < OUTPUTS; ++k) {
      sum = fma(upstream[k], map.values[k][c], sum);
    }
    grad_x[c * p.grad_x.channel] = X(sum);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    grid_slice(const GridSlice p, const X* __restrict__ x, const Node* __restrict__ grid,
               const Guide* __restrict__ guide, Result* __restrict__ result, X* __restrict__ grad_x,
               Guide* __restrict__ grad_guide) {
  const Share share(p.cover, blockIdx.x);
  if (share.count == 0) return;
  Corners* table = &shared_memory<Corners>();
  // Each pixel is loaded one turn ahead, so that the arithmetic hides the wait.
  Pixel next = share.load(p.cover, threadIdx.x, x, guide);
  load_nodes(p, share, grid, table);
  __syncthreads();
#pragma unroll 1
  for (int n = threadIdx.x; n < share.count; n += THREADS) {
    const Pixel pixel = next;
    Result* own = result + pixel.at(p.result);
    Real upstream[OUTPUTS];
#pragma unroll
    for (int k = 0; k < OUTPUTS; ++k) {
      if (BACKWARD) upstream[k] = Real(own[k * p.result.channel]);
    }
    next = share.load(p.cover, n + THREADS, x, guide);
    const Map map(pixel, p.cover.levels, table);
    if constexpr (BACKWARD) {
      store_gradients(p, pixel, map, upstream, grad_x, grad_guide);
    } else {
#pragma unroll
      for (int k = 0; k < OUTPUTS; ++k) {
        own[k * p.result.channel] = Result(apply(map.values[k], pixel));
      }
    }
  }
}
