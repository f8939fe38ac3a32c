// SSIM of two batches of images, and its gradients, in one pass over the inputs.
//
// A block marches down a band of a strip (strip.cuh), ROWS rows a step. Its threads take two roles
// in turn, and hand their results over through a tile in shared memory:
//
//   1. A thread for each column loads x and y and filters their moments vertically.
//   2. A thread for each run of ROWS pixels in a row filters horizontally and scores the pixels.
//   3. For gradients, the same threads filter the slopes of the scores horizontally.
//   4. The column threads filter those vertically and store the gradients.
//
// So only columns touch global memory, which coalesces, and the vertical filters keep their sums in
// registers, which leaves no vertical halo to reload. Threads in the strip's halo compute with
// whatever the tile holds, and nothing that they produce is kept. Bound by instruction issue, most
// of it the filters' multiply-adds.
//
// With MAP, the kernel writes the map or, if it computes gradients, reads that map's upstream
// gradient. Without, it writes each block's part of the result (ssim_terms.cuh), and the gradients
// are those of the sum over the scaled images, in units of SLOPE_UNIT. With PYRAMID, each plane has
// a result of its own.
//
// A volume goes through ssim_moments.cu first, and step 1 loads those moments. Step 4 then stores
// slopes for ssim_gradients.cu. So does a plane whose window is too tall for the registers, with
// its rows as the slices. A signal is a plane of one row, whose RADIUS_Y is 0.
//
// Compile-time: THREADS, BLOCKS (to fit on a multiprocessor), TILE_PITCH, HISTORY (0 to load pixels
// twice instead), SHARED_BYTES, and what the headers list.
#include "ssim/offset.cuh"
#include "ssim/ssim_runs.cuh"
#include "ssim/ssim_terms.cuh"
#include "ssim/strip.cuh"

constexpr bool WRITES_MAP = MAP && !GRADIENTS;
constexpr bool STAGES_WEIGHTS = READS_MAP || (WEIGHS && !MAP);
constexpr bool SUMS_L1 = L1 && !MAP && !VOLUME;
constexpr int RESULTS = PYRAMID ? LANES : 1;  // that a block adds to

// Zero padding takes no steps of its own, which would be most of a small plane's. The filters start
// out full of it, at the row from which a step's scores begin with the plane's, and are drained
// after the last score.
constexpr bool SKIPS_PADDING = !REFLECT;
constexpr int HIGHEST_ROW = RADIUS_Y - (RADIUS_Y + ROWS - 1) / ROWS * ROWS;

// The sums that a thread keeps: of (1 - S) / 2, and with L1 of |d|.
enum { LOSSES = 0, DISTANCES = L1 };

struct Ssim {
  Terms terms;
  Tiling tiling;
};

struct Arrays {
  const X* x;
  const Y* y;
  const Mask* mask;
  MapPixel* map;
  X* grad_x;
  Y* grad_y;
  Real* pooled;
  const Cell* moments;
  Real* slopes;
  const Offsets* offsets;
};

struct Shared {
  Tile tile;
  History history;
  double totals[1 + L1][THREADS];  // of the finished bands
  Key keys[2][THREADS];
  ColumnNote notes[THREADS];
  double warp_sums[RESULTS + L1][WARP];
  Factors factors;
  Real weights[ROWS][STAGES_WEIGHTS ? TILE_PITCH : 1];
};

static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch plan asks for too little memory");

// Finds the band's offsets, and tells the run threads about the columns.
__device__ __forceinline__ Run start_band(const Ssim& p, const Arrays& arrays, const Band& band,
                                          const Place& place, Inputs& in, Shared& shared) {
  const int64 volume = place.image * (p.tiling.channels / p.tiling.slices) + place.channel;
  const Terms& t = p.terms;
  const int first = max(band.first_row - REACH_Y, 0);
  const int end = min(band.end_row + REACH_Y, p.tiling.height);
  const Offsets offsets =
      VOLUME ? arrays.offsets[volume]
             : agree_on_offsets(in, t.scale_x, t.scale_y, first, end, place.leader, shared.keys);
  in.offset_x = offsets.x;
  in.offset_y = offsets.y;

  const int margin = t.margin_x;
  const int weight = place.exists ? weight_at(place.column, p.tiling.width, RADIUS_X, margin) : 0;
  const bool counted = place.owned && within(place.column, p.tiling.width, margin);
  shared.notes[threadIdx.x] = {offsets.x, offsets.y, int16(weight), counted};
  __syncthreads();
  return Run(shared.notes);
}

// Passes ROWS rows of weights on to the run threads.
__device__ __forceinline__ void stage_weights(const Ssim& p, const Weights& weights,
                                              const Place& place, int first, Shared& shared) {
  const int height = p.tiling.height;
  if (!within(place.source, p.tiling.width, p.terms.margin_x)) return;
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const int row = REFLECT && !within(first + r, height) ? mirror(first + r, height) : first + r;
    shared.weights[r][threadIdx.x] = within(row, height, p.terms.margin_y) ? weights[row] : 0;
  }
}

// Stores ROWS rows of the map, from the scores in the tile.
__device__ __forceinline__ void write_map(const Ssim& p, const Inputs& in, const Weights& weights,
                                          const Tile& tile, int first, const Band& band) {
  Pair pixels[ROWS];
  if (L1) {
    Inputs::Rows rows;
    in.load(first, rows);
    in.prepare(first, rows, pixels);
  }
  Real values[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const Real score = tile[r][threadIdx.x].v[0];
    const Real distance = L1 ? p.terms.l1_weight * fabs(in.difference(pixels[r])) : 0;
    values[r] = L1 ? fma(p.terms.by_score, score - 1, distance) : score;
    values[r] = weighted(weights[band.nearest(first + r)], values[r]);
  }
  store(weights.map, first, band, values);
}

__device__ __forceinline__ void march(const Ssim& p, const Arrays& arrays, const Place& place,
                                      const Band& band, Shared& shared) {
  const Terms& t = p.terms;
  const int height = p.tiling.height;
  const int width = p.tiling.width;
  const int me = threadIdx.x;
  const int top = max(band.first_row - REACH_Y, SKIPS_PADDING ? HIGHEST_ROW : -REACH_Y);
  const int bottom = min(band.end_row + REACH_Y, height + (SKIPS_PADDING ? RADIUS_Y : REACH_Y));
  const int first_score = max(band.first_row - REACH_Y + RADIUS_Y, SKIPS_PADDING ? 0 : -RADIUS_Y);
  const Weights weights = {place.of(arrays.mask, t.mask),
                           place.of(arrays.map, t.map, t.margin_y, t.margin_x)};
  const Column<X> grad_x = place.of(arrays.grad_x, t.grad_x);
  const Column<Y> grad_y = place.of(arrays.grad_y, t.grad_y);
  Place cell = place;
  cell.source >>= Pool::HALVES_X;
  const bool pools =
      PYRAMID && !VOLUME && place.owned && Pool::ends_cell(Pool::HALVES_X, place.column, width);
  const Pool pool = {cell.of(arrays.pooled, t.pooled), pools, place.column > 0};

  // A column of zero padding reads the edge and scales it away, which spares each row a test.
  const bool zero = !REFLECT && !within(place.column, width);
  Inputs in = t.inputs(place, arrays.x, arrays.y, arrays.mask, height);
  if (zero) in.scale_x = in.scale_y = 0;
  const Slice slice = {place.of(arrays.moments, t.moments), zero};
  Inputs::Rows next;
  Cell next_moments[ROWS];
  const auto load = [&](int row) {
    VOLUME ? slice.load(in, row, next_moments) : in.load(row, next);
  };
  load(top);
  const Run run = start_band(p, arrays, band, place, in, shared);
  const auto add_distances = [&](int first, const Pair(&pixels)[ROWS]) {
    const Real sum = sum_distances(in, weights, first, band, pixels);
    if (place.owned) shared.totals[DISTANCES][me] += sum;
  };

  StreamFilter<4, RADIUS_Y> moment_filter;
  StreamFilter<SLOPES, RADIUS_Y> slope_filter;
  Tile& tile = shared.tile;
  int slot = 0;
  const auto next_slot = [&] { slot = slot + 1 < HISTORY ? slot + 1 : 0; };

  // Step 4, for the rows from `first` on. Without a history, `again` has their pixels.
  const auto finish = [&](int first, const Inputs::Rows& again, bool drains) {
    Pair pixels[ROWS];
    if (!VOLUME) HISTORY ? shared.history.recall(slot, pixels) : in.prepare(first, again, pixels);
    Gradients gradients;
    Real of_slice[SLOPES][ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const Cell slopes = drains ? slope_filter.drain() : slope_filter.push(t.taps_y, tile[r][me]);
      const Real fold = fold_at(first + r, height) * fold_at(place.column, width);
#pragma unroll
      for (int n = 0; n < SLOPES; ++n) {
        of_slice[n][r] = slopes.v[n] * fold;
      }
      if (VOLUME) continue;
      const Real factor = L1 ? fold * shared.factors.slopes : fold;
      const Real weight = L1 && place.owned ? weights[band.nearest(first + r)] : 0;
      gradients.set(r, t, in, slopes, factor, pixels[r], weight);
    }
    if (SUMS_L1) add_distances(first, pixels);
    if (!place.owned) return;
    if (VOLUME) {
#pragma unroll
      for (int n = 0; n < SLOPES; ++n) {
        store(place.of(arrays.slopes + n * t.slope_gap, t.moments), first, band, of_slice[n]);
      }
    } else {
      if (ZEROES) gradients.unmask(in.mask, first, band);
      gradients.store_in(t, grad_x, grad_y, first, band);
    }
  };

  if (SKIPS_PADDING) moment_filter.fill(t.taps_y, in.moments_of_padding());
  double total = 0;
  int row = top;
  for (; row < bottom; row += ROWS) {
    next_slot();

    // Step 1.
    Pair pixels[ROWS];
    VOLUME ? slice.pad(in, row, next_moments) : in.prepare(row, next, pixels);
    if (HISTORY) shared.history.keep(slot, pixels);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      tile[r][me] = moment_filter.push(t.taps_y, VOLUME ? next_moments[r] : moments_of(pixels[r]));
    }
    if (SUMS_L1 && !GRADIENTS) add_distances(row, pixels);
    pool.step(t, in, row, band);
    // With gradients, registers are too scarce to hold the next rows through steps 2 and 3.
    const bool warming_up = row + ROWS - RADIUS_Y <= first_score;
    if (!GRADIENTS || warming_up) load(row + ROWS);
    if (warming_up) continue;
    if (STAGES_WEIGHTS) stage_weights(p, weights, place, row - RADIUS_Y, shared);
    __syncthreads();

    // Step 2.
    Cell cells[ROWS];
    const Real loss = run.score(tile, t.taps_x, t.two_c1, t.two_c2, shared.weights[run.row], cells);
    const int scored = row - RADIUS_Y + run.row;
    if (!MAP && band.holds(scored) && within(scored, height, t.margin_y)) total += loss;
    if (GRADIENTS) {
      run.weigh(weight_at(scored, height, RADIUS_Y, t.margin_y), shared.weights[run.row], cells);
    }
    __syncthreads();
    if (!MAP && !GRADIENTS) continue;
    run.write(tile, 1, cells);
    __syncthreads();

    if (WRITES_MAP) {
      if (place.owned && within(place.column, width, t.margin_x)) {
        write_map(p, in, weights, tile, row - RADIUS_Y, band);
      }
      continue;
    }

    // Step 3.
    Cell sums[ROWS];
    run.spread(tile, t.taps_x, cells, sums);
    __syncthreads();
    run.write(tile, 2, sums);
    Inputs::Rows again;
    if (!HISTORY && !VOLUME) in.load(row - REACH_Y, again);
    load(row + ROWS);
    __syncthreads();

    // Step 4.
    finish(row - REACH_Y, again, false);
  }
  shared.totals[LOSSES][me] += total;

  for (; SKIPS_PADDING && GRADIENTS && row < band.end_row + REACH_Y; row += ROWS) {
    next_slot();
    Inputs::Rows again;
    if (!HISTORY && !VOLUME) in.load(row - REACH_Y, again);
    finish(row - REACH_Y, again, true);
  }
}

// Stores the block's part of its group's result or, in a pyramid, of each lane's.
__device__ __forceinline__ void store_parts(const Ssim& p, Shared& shared, double* partials) {
  const Tiling& tiling = p.tiling;
  const int64 group = blockIdx.x / tiling.blocks_per_group;
  const int block = blockIdx.x % tiling.blocks_per_group;
  const double distances =
      SUMS_L1 ? block_sum(shared.totals[DISTANCES][threadIdx.x], shared.warp_sums[RESULTS - 1 + L1])
              : 0;
#pragma unroll
  for (int lane = 0; lane < RESULTS; ++lane) {
    const bool is_mine = threadIdx.x / ROWS % RESULTS == lane;
    const double losses =
        block_sum(is_mine ? shared.totals[LOSSES][threadIdx.x] : 0, shared.warp_sums[lane]);
    int64 result = group;
    if (RESULTS > 1) {
      const int64 channel = group % tiling.slabs_per_image * LANES + lane;
      if (channel >= tiling.channels) break;
      result = group / tiling.slabs_per_image * tiling.channels + channel;
    }
    const int64 partial = p.terms.first_partial + result * p.terms.partials_per_result + block;
    if (threadIdx.x == 0) {
      shared.factors.store_part(p.terms, losses, distances, block == 0, partials + partial);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    ssim(Ssim p, const X* __restrict__ x, const Y* __restrict__ y, const Mask* __restrict__ mask,
         MapPixel* __restrict__ map, const Real* __restrict__ norms, X* __restrict__ grad_x,
         Y* __restrict__ grad_y, Real* __restrict__ pooled, const Cell* __restrict__ moments,
         Real* __restrict__ slopes, const Offsets* __restrict__ offsets,
         double* __restrict__ partials, const Number* __restrict__ numbers) {
  p.terms.read(numbers);
  Shared& shared = shared_memory<Shared>();
  const Arrays arrays = {x, y, mask, map, grad_x, grad_y, pooled, moments, slopes, offsets};
  shared.totals[LOSSES][threadIdx.x] = shared.totals[DISTANCES][threadIdx.x] = 0;
  if (threadIdx.x == 0) shared.factors.set(p.terms, norms, blockIdx.x / p.tiling.blocks_per_group);
  for_each_band(p.tiling, [&](int64 strip, const Band& band) {
    march(p, arrays, Place(p.tiling, strip), band, shared);
  });
  if (!MAP) store_parts(p, shared, partials);
}
