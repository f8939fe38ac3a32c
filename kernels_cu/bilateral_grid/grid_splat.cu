// The first stage of a bilateral grid's gradient: what a share of a cell's pixels (cell.cuh) adds
// to the nodes around the cell.
//
// Which levels a pixel adds to depends on its data, so a scatter would need atomics. Here each warp
// owns one level instead, and keeps that level's sums in registers. The block stages its pixels in
// shared memory, and each warp goes through all of them, adding those next to its level. On a
// smooth image most warps have none; on noise all do, with a quarter of their lanes. A grid with
// more levels than a block has warps gets several blocks for each share. Bound by instruction
// issue.
//
// Compile-time: Result (the stored type), STAGED (the pixels in shared memory), and what the header
// lists.
#include "bilateral_grid/cell.cuh"
#include "common/reduce.cuh"

constexpr int CORNERS = 4;  // top left, top right, bottom left and bottom right
constexpr int WARPS = THREADS / WARP;

// On a multiprocessor. Three leave a thread 80 registers, which is enough for 48 words of sums.
constexpr int BLOCKS = CORNERS * COEFFICIENTS * sizeof(Real) <= 48 * 4 ? 3 : 1;

struct GridSplat {
  Cover cover;
  Strides upstream;
};

struct Stage {
  Real down[STAGED], across[STAGED], up[STAGED];
  Real colour[INPUTS][STAGED];
  Real upstream[OUTPUTS][STAGED];
  int level[STAGED];
};

using Sums = Real[CORNERS][COEFFICIENTS];

__device__ __forceinline__ void load_stage(const GridSplat& p, const Share& share, int first,
                                           const X* x, const Guide* guide, const Result* upstream,
                                           Stage& stage) {
#pragma unroll
  for (int turn = 0; turn < STAGED / THREADS; ++turn) {
    const int i = turn * THREADS + threadIdx.x;
    const Pixel pixel = share.load(p.cover, share.top(first + i), x, guide);
    const Result* own = upstream + pixel.at(p.upstream);
#pragma unroll
    for (int k = 0; k < OUTPUTS; ++k) {
      stage.upstream[k][i] = Real(own[k * p.upstream.channel]);
    }
#pragma unroll
    for (int c = 0; c < INPUTS; ++c) {
      stage.colour[c][i] = pixel.colour[c];
    }
    const Depth depth(pixel.guide(), p.cover.levels);
    stage.down[i] = pixel.down;
    stage.across[i] = pixel.across;
    stage.up[i] = depth.up;
    stage.level[i] = depth.level;
  }
}

__device__ __forceinline__ void add_pixel(const Stage& stage, int i, Real level_weight,
                                          Sums& sums) {
  const Real down = stage.down[i], across = stage.across[i];
  const Real weights[CORNERS] = {(1 - down) * (1 - across), (1 - down) * across,
                                 down * (1 - across), down * across};
#pragma unroll
  for (int k = 0; k < OUTPUTS; ++k) {
    const Real upstream = level_weight * stage.upstream[k][i];
#pragma unroll
    for (int corner = 0; corner < CORNERS; ++corner) {
      const Real part = upstream * weights[corner];
      Real* row = &sums[corner][k * (INPUTS + 1)];
#pragma unroll
      for (int c = 0; c < INPUTS; ++c) {
        row[c] = fma(part, stage.colour[c][i], row[c]);
      }
      row[INPUTS] += part;
    }
  }
}

// `partials` has the axes grid, cell's row, cell's column, share, level, corner and coefficient.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    grid_splat(const GridSplat p, const X* __restrict__ x, const Guide* __restrict__ guide,
               const Result* __restrict__ upstream, Real* __restrict__ partials) {
  const unsigned blocks_per_share = (p.cover.levels + WARPS - 1) / WARPS;
  const unsigned which = blockIdx.x / blocks_per_share;
  const int level = blockIdx.x % blocks_per_share * WARPS + threadIdx.x / WARP;
  const int lane = threadIdx.x % WARP;
  const Share share(p.cover, which, 1);  // Each pixel is a run.
  Stage& stage = shared_memory<Stage>();

  Sums sums = {};
  for (int first = 0; first < share.count; first += STAGED) {
    load_stage(p, share, first, x, guide, upstream, stage);
    __syncthreads();
    const int count = level < p.cover.levels ? min(share.count - first, STAGED) : 0;
#pragma unroll 1
    for (int i = lane; i < count; i += WARP) {
      const unsigned above = level - stage.level[i];
      if (above <= 1) add_pixel(stage, i, above ? stage.up[i] : 1 - stage.up[i], sums);
    }
    __syncthreads();
  }

  if (level >= p.cover.levels) return;
  partials += (int64(which) * p.cover.levels + level) * (CORNERS * COEFFICIENTS);
#pragma unroll
  for (int i = 0; i < CORNERS * COEFFICIENTS; ++i) {
    const Real sum = team_sum<Real>(sums[i / COEFFICIENTS][i % COEFFICIENTS], WARP);
    if (lane == 0) partials[i] = sum;
  }
}
