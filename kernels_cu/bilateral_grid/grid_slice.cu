// A bilateral grid's result: each pixel reads an affine map from the grid, and applies it. With
// BACKWARD it gives the gradients of the image and of the guide instead.
//
// A block puts the nodes around its cell (cell.cuh) in shared memory. A thread goes down a run, and
// keeps in registers what its column needs of them between two levels. So it reads them again only
// when the guide crosses a level. In noise that is at every pixel, and those reads set the time.
//
// Compile-time: Node and Result (the stored types), BACKWARD, TURN (the pixels that a thread loads
// at once, or 1 where each pixel is a run), BLOCKS (on a multiprocessor), and what the header
// lists.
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
  int32 run;
};

// The function base + u by_u + v by_v + u v by_both, on the unit square.
struct alignas(16) Bilinear {
  Real base, by_u, by_v, by_both;

  __device__ __forceinline__ Real at_zero(Real u) const { return fma(u, by_u, base); }
  __device__ __forceinline__ Real slope(Real u) const { return fma(u, by_both, by_v); }
};

// Each level's coefficients, as functions of a pixel's `across` and `down`.
__device__ __forceinline__ void load_nodes(const GridSlice& p, const Share& share, const Node* grid,
                                           Bilinear* table) {
  const NodeStrides& s = p.nodes;
  const int64 right = p.cover.columns.nodes > 1 ? s.column : 0;
  const int64 below = p.cover.rows.nodes > 1 ? s.row : 0;
  grid += share.grid * s.grid + share.rows.cell * s.row + share.columns.cell * s.column;
#pragma unroll 3
  for (int i = threadIdx.x; i < p.cover.levels * COEFFICIENTS; i += THREADS) {
    const int m = i % COEFFICIENTS, level = i / COEFFICIENTS;
    const Node* node = grid + m * s.coefficient + level * s.level;
    const Real top = Real(node[0]), bottom = Real(node[below]);
    const Real top_slope = Real(node[right]) - top;
    const Real bottom_slope = Real(node[below + right]) - bottom;
    table[level * PITCH + m] = {top, top_slope, bottom - top, bottom_slope - top_slope};
  }
}

// The coefficients along one column and above one level, as functions of `down` and `up`.
struct Column {
  int level = -1;
  Bilinear coefficients[COEFFICIENTS];

  __device__ __forceinline__ void move_to(int next, int levels, Real across,
                                          const Bilinear* table) {
    if (TURN > 1 && next == level) return;
    level = next;
    const Bilinear* lower = table + level * PITCH;
    const Bilinear* upper = levels > 1 ? lower + PITCH : lower;
#pragma unroll
    for (int m = 0; m < COEFFICIENTS; ++m) {
      const Bilinear low = lower[m], high = upper[m];
      const Real top = low.at_zero(across), by_down = low.slope(across);
      coefficients[m] = {top, by_down, high.at_zero(across) - top, high.slope(across) - by_down};
    }
  }
};

// A pixel's affine map, and how that changes from one level to the next.
struct Map {
  Real values[OUTPUTS][INPUTS + 1];
  Real slopes[OUTPUTS][INPUTS + 1];

  __device__ __forceinline__ Map(const Column& column, Real down, Real up) {
#pragma unroll
    for (int m = 0; m < COEFFICIENTS; ++m) {
      const Bilinear& each = column.coefficients[m];
      const Real slope = slopes[m / (INPUTS + 1)][m % (INPUTS + 1)] = each.slope(down);
      values[m / (INPUTS + 1)][m % (INPUTS + 1)] = fma(up, slope, each.at_zero(down));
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

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    grid_slice(const GridSlice p, const X* __restrict__ x, const Node* __restrict__ grid,
               const Guide* __restrict__ guide, Result* __restrict__ result, X* __restrict__ grad_x,
               Guide* __restrict__ grad_guide) {
  const Share share(p.cover, blockIdx.x, TURN > 1 ? p.run : 1);
  if (share.count == 0) return;
  Bilinear* table = &shared_memory<Bilinear>();
  load_nodes(p, share, grid, table);
  __syncthreads();
#pragma unroll 1
  for (int n = threadIdx.x; n < share.count; n += THREADS) {
    const Place top = share.top(n);
    const int end = TURN > 1 ? share.end(top) : top.row + 1;
    Column column;
#pragma unroll 1
    for (int row = top.row; row < end; row += TURN) {
      Pixel pixels[TURN];
      Real upstream[TURN][OUTPUTS];
#pragma unroll
      for (int i = 0; i < TURN; ++i) {
        pixels[i] = share.load(p.cover, {top.image, min(row + i, end - 1), top.column}, x, guide);
        const Result* own = result + pixels[i].at(p.result);
#pragma unroll
        for (int k = 0; k < OUTPUTS; ++k) {
          if (BACKWARD) upstream[i][k] = Real(own[k * p.result.channel]);
        }
      }
#pragma unroll
      for (int i = 0; i < TURN; ++i) {
        if (row + i >= end) break;
        const Pixel& pixel = pixels[i];
        const Depth depth(pixel.guide(), p.cover.levels);
        column.move_to(depth.level, p.cover.levels, pixel.across, table);
        const Map map(column, pixel.down, depth.up);
        if constexpr (BACKWARD) {
          store_gradients(p, pixel, map, upstream[i], grad_x, grad_guide);
        } else {
          Result* own = result + pixel.at(p.result);
#pragma unroll
          for (int k = 0; k < OUTPUTS; ++k) {
            own[k * p.result.channel] = Result(apply(map.values[k], pixel));
          }
        }
      }
    }
  }
}
