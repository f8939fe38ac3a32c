// The run threads' part of SSIM: filtering along rows, and scoring.
#ifndef CUPYOPS_SSIM_RUNS_CUH
#define CUPYOPS_SSIM_RUNS_CUH

#include "ssim/ssim_formula.cuh"

using Tile = Cell[ROWS][TILE_PITCH];

// What the run threads need to know of a column.
struct ColumnNote {
  float offset_x, offset_y;
  int16 weight;   // of its scores in the gradient: 0, 1 or 2
  int16 counted;  // whether this block adds its scores to the sum
};

// A thread's run: ROWS neighbouring pixels in one row of the tile. Neighbouring threads take
// neighbouring rows, which the odd TILE_PITCH puts in different banks.
struct Run {
  // Where each field of `flags` starts. A field has a bit for each pixel.
  enum { COUNTED = 0, DROPPED = 8, DOUBLED = 16 };
  static_assert(ROWS <= 8, "a field of flags has 8 bits");

  int row;
  int first;  // the tile's index of the first sample under the first pixel's window
  unsigned flags = 0;
  Pair shift = {};

  __device__ __forceinline__ bool is(int field, int j) const { return flags >> (field + j) & 1; }

  // The tile's index of pixel j. Each horizontal filter moves the run RADIUS_X to the right.
  __device__ __forceinline__ int at(int j, int filters) const {
    return first + (j + RADIUS_X * filters) * LANES;
  }

  __device__ __forceinline__ explicit Run(const ColumnNote (&notes)[THREADS]) {
    const int run = threadIdx.x / ROWS;
    row = threadIdx.x % ROWS;
    first = run / LANES * ROWS * LANES + run % LANES;
#pragma unroll
    for (int j = 0; j < ROWS; ++j) {
      if (at(j, 1) >= THREADS) break;
      const ColumnNote note = notes[at(j, 1)];
      flags |= note.counted << (COUNTED + j);
      flags |= (note.weight == 0) << (DROPPED + j);
      flags |= (note.weight == 2) << (DOUBLED + j);
      // The gap between planes is wide enough that a run has weights in only one.
      if (note.weight) {
        shift = {Real(note.offset_x) + note.offset_y, Real(note.offset_x) - note.offset_y};
      }
    }
  }

  __device__ __forceinline__ void write(Tile& tile, int filters, const Cell (&cells)[ROWS]) const {
#pragma unroll
    for (int j = 0; j < ROWS; ++j) {
      tile[row][at(j, filters)] = cells[j];
    }
  }

  // Finishes the moments' filter and returns the run's loss, under the mask in `weights`. Leaves
  // each pixel's slopes in `cells` or, without gradients, its S.
  __device__ __forceinline__ Real score(const Tile& tile, const Taps<RADIUS_X>& taps, Real two_c1,
                                        Real two_c2, const Real* weights,
                                        Cell (&cells)[ROWS]) const {
    const auto moments = [&](int i) { return tile[row][at(i, 0)]; };
    filter_run<4>(taps, moments, {{-0.0, -0.0, two_c2, -0.0}}, cells);
    Real sum = 0;
#pragma unroll
    for (int j = 0; j < ROWS; ++j) {
      const Score s = score_pixel(cells[j], shift, two_c1, two_c2);
      if (is(COUNTED, j)) sum += WEIGHS && !MAP ? weighted(weights[at(j, 1)], s.loss) : s.loss;
      cells[j] = GRADIENTS ? s.slopes : Cell{{fma(Real(-2), s.loss, Real(1))}};
    }
    return sum;
  }

  // Multiplies the slopes by their weights and, with MAP or WEIGHS, by their row's `weights`.
  // A weight of 0 also removes any NaN that came from another plane.
  __device__ __forceinline__ void weigh(int row_weight, const Real* weights,
                                        Cell (&slopes)[ROWS]) const {
    if (!MAP && !WEIGHS && row_weight == 1 && flags >> DROPPED == 0) return;
#pragma unroll
    for (int j = 0; j < ROWS; ++j) {
      const Real weight = REFLECT ? row_weight << is(DOUBLED, j) : 1;
      const Real factor = MAP || WEIGHS ? weight * weights[at(j, 1)] : weight;
#pragma unroll
      for (int n = 0; n < SLOPES; ++n) {
        slopes[j].v[n] = row_weight && !is(DROPPED, j) ? weighted(factor, slopes[j].v[n]) : 0;
      }
    }
  }

  // Filters the slopes along the row: the run's own, and its neighbours' from the tile.
  __device__ __forceinline__ void spread(const Tile& tile, const Taps<RADIUS_X>& taps,
                                         const Cell (&own)[ROWS], Cell (&sums)[ROWS]) const {
    const auto slopes = [&](int i) { return i < ROWS ? own[i] : tile[row][at(i, 1)]; };
    filter_run<SLOPES>(taps, slopes, {{-0.0, -0.0, -0.0, -0.0}}, sums);
  }
};

#endif
