// SSIM of two batches of images, and its gradients, in one pass over the inputs.
//
// A block marches down a strip (strip.cuh), ROWS rows a step. Its threads take two roles in turn
// and hand their results over through a tile in shared memory:
//
//   1. A thread for each column loads x and y and filters their moments vertically.
//   2. A thread for each run of ROWS pixels in a row filters horizontally and scores the pixels.
//   3. For gradients, the same threads filter the slopes of the scores horizontally.
//   4. The column threads filter those vertically and store the gradients.
//
// So global memory is touched by columns only, which coalesces, and the vertical filters keep their
// history in registers, which leaves no vertical halo to reload. Threads in the strip's halo
// compute with whatever the tile holds, and nothing that they produce is kept. Bound by instruction
// issue, most of it the filters' multiply-adds.
//
// Compile-time: X, Y, MapPixel (stored types), THREADS, BLOCKS (to fit on a multiprocessor),
// TILE_PITCH, SHARED_BYTES, MAP, and what the headers list. With MAP, the kernel writes the map of
// S or, if it computes gradients, reads that map's upstream gradient. Without, it writes each
// block's sum of losses, and the gradients are those of the sum of S over the scaled images, in
// units of SLOPE_UNIT.
#include "offset.cuh"
#include "reduce.cuh"
#include "ssim_formula.cuh"

constexpr bool WRITES_MAP = MAP && !GRADIENTS;
constexpr bool READS_MAP = MAP && GRADIENTS;

struct Ssim {
  Strides x, y, map, grad_x, grad_y;
  Tiling tiling;
  int32 margin;  // the pixels at each edge that have no score: RADIUS under "valid", or 0
  Real scale_x, scale_y;
  Real two_c1, two_c2;
  Taps taps;
};

// What the run threads need to know of a column.
struct ColumnNote {
  float offset_x, offset_y;
  int16 weight;
  int16 counted;
};

using Tile = Cell[ROWS][TILE_PITCH];

struct Shared {
  Tile tile[BUFFERS];
  Pair history[HISTORY ? HISTORY * ROWS : 1][HISTORY ? THREADS : 2];
  union {
    Real upstream[READS_MAP ? ROWS : 1][TILE_PITCH];
    ColumnNote notes[THREADS];
    double warp_sums[WARP];
  };
};

// How often the score at index i of an axis enters the gradient. The transpose of mirroring folds
// the padding back. That equals filtering the mirrored slopes with those at the edges doubled, and
// then halving the result at the edges.
__device__ __forceinline__ int weight_at(int i, int n, int margin) {
  if (!(REFLECT && GRADIENTS)) return within(i, n, margin);
  if (!within(i, n, -RADIUS)) return 0;
  return within(mirror(i, n), n, 1) ? 1 : 2;
}

__device__ __forceinline__ Real fold_at(int i, int n) {
  return REFLECT && !within(i, n, 1) ? 0.5 : 1;
}

// A thread's column of both images. Loading and using rows are apart, so that work hides the wait.
struct Inputs {
  Column<const X> x;
  Column<const Y> y;
  bool in_padding;
  Real offset_x, offset_y;

  struct Rows {
    X x[ROWS];
    Y y[ROWS];
  };

  __device__ __forceinline__ void load(const Ssim& p, int first, Rows& rows) const {
    const int height = p.tiling.height;
    int sources[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      sources[r] = min(unsigned(first + r), unsigned(height - 1));
    }
    if (REFLECT && !(first >= 0 && first + ROWS <= height)) {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        sources[r] = mirror(first + r, height);
      }
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      rows.x[r] = x[sources[r]];
      rows.y[r] = y[sources[r]];
    }
  }

  // The rows padded, scaled to a range of 1, and less their offsets. Most rows need none of that.
  __device__ __forceinline__ void prepare(const Ssim& p, int first, const Rows& rows,
                                          Pair (&pairs)[ROWS]) const {
    Real a[ROWS], b[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      a[r] = Real(rows.x[r]);
      b[r] = Real(rows.y[r]);
    }
    const bool padded = !REFLECT && (in_padding || first < 0 || first + ROWS > p.tiling.height);
    if (padded || offset_x != 0 || offset_y != 0 || p.scale_x != 1 || p.scale_y != 1) {
      if (padded) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
          if (in_padding || !within(first + r, p.tiling.height)) a[r] = b[r] = 0;
        }
      }
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        a[r] = fma(a[r], p.scale_x, -offset_x);
        b[r] = fma(b[r], p.scale_y, -offset_y);
      }
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      pairs[r] = {a[r] + b[r], a[r] - b[r]};
    }
  }
};

// A thread's run: ROWS neighbouring pixels in one row of the tile. Neighbouring threads take
// neighbouring rows, which the odd TILE_PITCH puts in different banks.
struct Run {
  static constexpr unsigned ALL = (1u << ROWS) - 1;

  int row;
  int first;  // the tile's index of the first sample under the first pixel's window
  unsigned once = 0, twice = 0, counted = 0;  // a bit for each pixel
  Pair shift = {};

  // The tile's index of pixel j. Each horizontal filter moves the run RADIUS to the right.
  __device__ __forceinline__ int at(int j, int filters) const {
    return first + (j + RADIUS * filters) * LANES;
  }

  __device__ __forceinline__ explicit Run(const ColumnNote (&notes)[THREADS]) {
    const int run = threadIdx.x / ROWS;
    row = threadIdx.x % ROWS;
    first = run / LANES * ROWS * LANES + run % LANES;
#pragma unroll
    for (int j = 0; j < ROWS; ++j) {
      if (at(j, 1) >= THREADS) {
        once |= 1u << j;  // past the strip, where any weight will do
        continue;
      }
      const ColumnNote note = notes[at(j, 1)];
      once |= (note.weight == 1) << j;
      twice |= (REFLECT && note.weight == 2) << j;
      counted |= note.counted << j;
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
};

// Step 2. Leaves each pixel's slopes in `cells`, or S itself for a map, and returns the run's loss.
__device__ __forceinline__ Real score_run(const Ssim& p, const Run& run, const Tile& tile,
                                          Cell (&cells)[ROWS]) {
  const auto moments = [&](int i) { return tile[run.row][run.at(i, 0)]; };
  filter_run<4>(p.taps, moments, {{-0.0, -0.0, p.two_c2, -0.0}}, cells);
  Real sum = 0;
#pragma unroll
  for (int j = 0; j < ROWS; ++j) {
    const Score s = score(cells[j], run.shift, p.two_c1, p.two_c2);
    if (run.counted >> j & 1) sum += s.loss;
    cells[j] = GRADIENTS ? s.slopes : Cell{{fma(Real(-2), s.loss, Real(1))}};
  }
  return sum;
}

// Weighs a run's slopes. A weight of 0 also removes any NaN that came from another plane.
__device__ __forceinline__ void weigh_run(const Run& run, int row_weight, const Shared& shared,
                                          Cell (&slopes)[ROWS]) {
  if (!READS_MAP && row_weight == 1 && run.once == Run::ALL) return;
#pragma unroll
  for (int j = 0; j < ROWS; ++j) {
    const int weight = row_weight * ((run.once >> j & 1) + 2 * (run.twice >> j & 1));
    const Real upstream = READS_MAP ? shared.upstream[run.row][run.at(j, 1)] : 1;
    const Real factor = REFLECT ? weight * upstream : upstream;
#pragma unroll
    for (int n = 0; n < SLOPES; ++n) {
      slopes[j].v[n] = weight ? slopes[j].v[n] * factor : 0;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    ssim(const Ssim p, const X* __restrict__ x, const Y* __restrict__ y, MapPixel* __restrict__ map,
         X* __restrict__ grad_x, Y* __restrict__ grad_y, double* __restrict__ partials) {
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch plan asks for too little memory");
  Shared& shared = shared_memory<Shared>();
  const int height = p.tiling.height;
  const int width = p.tiling.width;
  const int me = threadIdx.x;
  const Place place(p.tiling);
  const int top = place.first_row - REACH;
  const int bottom = place.end_row + REACH;

  Inputs in = {{x, p.x, place}, {y, p.y, place}, !within(place.column, width)};
  const Column<MapPixel> map_column(map, p.map, place, p.margin);
  const Column<X> out_x(grad_x, p.grad_x, place);
  const Column<Y> out_y(grad_y, p.grad_y, place);
  Inputs::Rows next;
  in.load(p, top, next);

  const Key key_x = sample(in.x, p.scale_x, max(top, 0), min(bottom, height));
  const Key key_y = sample(in.y, p.scale_y, max(top, 0), min(bottom, height));
  Key* keys = reinterpret_cast<Key*>(shared.tile);
  in.offset_x = agree_on_offset(key_x, place.leader, keys);
  in.offset_y = agree_on_offset(key_y, place.leader, keys + THREADS);

  const int column_weight = place.exists ? weight_at(place.column, width, p.margin) : 0;
  const bool counted = place.owned && within(place.column, width, p.margin);
  shared.notes[me] = {float(in.offset_x), float(in.offset_y), int16(column_weight), counted};
  __syncthreads();
  const Run run(shared.notes);
  if (READS_MAP) __syncthreads();

  StreamFilter<4> moment_filter;
  StreamFilter<SLOPES> slope_filter;
  double total = 0;
  int buffer = 0;
  int slot = 0;

  for (int row = top; row < bottom; row += ROWS) {
    if (!GRADIENTS && BUFFERS == 2) buffer ^= 1;
    auto& tile = shared.tile[buffer];
    slot = slot + 1 < HISTORY ? slot + 1 : 0;
    Pair pairs[ROWS];
    in.prepare(p, row, next, pairs);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      tile[r][me] = moment_filter.push(p.taps, moments_of(pairs[r]));
      if (HISTORY) shared.history[slot * ROWS + r][me] = pairs[r];
    }
    // With gradients, registers are too scarce to hold the next rows through steps 2 and 3.
    const bool warming_up = row + ROWS - top <= 2 * RADIUS;
    if (!GRADIENTS || warming_up) in.load(p, row + ROWS, next);
    if (warming_up) continue;
    if (READS_MAP && column_weight) {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const int i = REFLECT ? mirror(row - RADIUS + r, height) : row - RADIUS + r;
        shared.upstream[r][me] = within(i, height, p.margin) ? Real(map_column[i]) : 0;
      }
    }
    __syncthreads();

    Cell cells[ROWS];
    const Real loss = score_run(p, run, tile, cells);
    const int score_row = row - RADIUS + run.row;
    if (place.in_band(score_row) && within(score_row, height, p.margin)) total += loss;
    if (GRADIENTS) weigh_run(run, weight_at(score_row, height, p.margin), shared, cells);
    if (BUFFERS == 1 || WRITES_MAP) __syncthreads();

    if (WRITES_MAP) {
      run.write(tile, 1, cells);
      __syncthreads();
      Real scores[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        scores[r] = tile[r][me].v[0];
      }
      if (place.owned) store(map_column, row - RADIUS, place, scores);
    }

    if (GRADIENTS) {
      Tile& other = shared.tile[BUFFERS - 1];
      run.write(other, 1, cells);
      __syncthreads();
      const auto slopes = [&](int i) { return i < ROWS ? cells[i] : other[run.row][run.at(i, 1)]; };
      Cell sums[ROWS];
      filter_run<SLOPES>(p.taps, slopes, {{-0.0, -0.0, -0.0, -0.0}}, sums);
      if (BUFFERS == 1) __syncthreads();
      run.write(tile, 2, sums);

      Inputs::Rows own;
      if (!HISTORY) in.load(p, row - REACH, own);
      in.load(p, row + ROWS, next);
      __syncthreads();
      if (!HISTORY) in.prepare(p, row - REACH, own, pairs);
      Real for_x[ROWS], for_y[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const Cell filtered = slope_filter.push(p.taps, tile[r][me]);
        const int back = (REACH - r + ROWS - 1) / ROWS;
        const int from = slot >= back ? slot - back : slot - back + HISTORY;
        if (HISTORY) pairs[r] = shared.history[from * ROWS + r + back * ROWS - REACH][me];
        const Real fold = fold_at(row - REACH + r, height) * fold_at(place.column, width);
        for_x[r] = gradient<1>(filtered, pairs[r]) * fold * (MAP ? SLOPE_UNIT * p.scale_x : 1);
        for_y[r] = gradient<-1>(filtered, pairs[r]) * fold * (MAP ? SLOPE_UNIT * p.scale_y : 1);
      }
      if (place.owned) store(out_x, row - REACH, place, for_x);
      if (place.owned && GRADIENTS == 2) store(out_y, row - REACH, place, for_y);
    }
  }

  if (!MAP) {
    total = block_sum(total, shared.warp_sums);
    if (me == 0) partials[blockIdx.x] = total;
  }
}
