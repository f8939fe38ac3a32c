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
// With MAP, the kernel writes the map of S or, if it computes gradients, reads that map's upstream
// gradient. Without, it writes each block's sum of losses, and the gradients are those of the sum
// of S over the scaled images, in units of SLOPE_UNIT.
//
// Compile-time: X, Y, MapPixel (stored types), MAP, THREADS, BLOCKS (to fit on a multiprocessor),
// TILE_PITCH, HISTORY (0 to load pixels twice instead), SHARED_BYTES, and what the headers list.
#include "offset.cuh"
#include "reduce.cuh"
#include "ssim_columns.cuh"
#include "ssim_runs.cuh"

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

struct Arrays {
  const X* x;
  const Y* y;
  MapPixel* map;
  X* grad_x;
  Y* grad_y;
};

struct Shared {
  Tile tile;
  History history;
  double totals[THREADS];  // of the finished bands
  Key keys[2][THREADS];
  ColumnNote notes[THREADS];
  double warp_sums[WARP];
  Real upstream[ROWS][READS_MAP ? TILE_PITCH : 1];
};

static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch plan asks for too little memory");

// How often the score at index i of an axis enters the gradient. The transpose of mirroring folds
// the padding back. That equals filtering the mirrored slopes with those at the edges doubled, and
// then halving the result at the edges.
__device__ __forceinline__ int weight_at(int i, int n, int margin) {
  if (!(REFLECT && GRADIENTS)) return within(i, n, margin);
  if (!within(i, n, -RADIUS)) return 0;
  return within(i, n, 1) || within(mirror(i, n), n, 1) ? 1 : 2;
}

__device__ __forceinline__ Real fold_at(int i, int n) {
  return REFLECT && !within(i, n, 1) ? 0.5 : 1;
}

// Finds the band's offsets, and tells the run threads about the columns.
__device__ __forceinline__ Run start_band(const Ssim& p, const Band& band, const Place& place,
                                          Inputs& in, Shared& shared) {
  const int first = max(band.first_row - REACH, 0);
  const int end = min(band.end_row + REACH, p.tiling.height);
  const Key key_x = sample(in.x, p.scale_x, first, end);
  const Key key_y = sample(in.y, p.scale_y, first, end);
  const float offset_x = agree_on_offset(key_x, place.leader, shared.keys[0]);
  const float offset_y = agree_on_offset(key_y, place.leader, shared.keys[1]);
  in.offset_x = offset_x;
  in.offset_y = offset_y;

  const int weight = place.exists ? weight_at(place.column, p.tiling.width, p.margin) : 0;
  const bool counted = place.owned && within(place.column, p.tiling.width, p.margin);
  shared.notes[threadIdx.x] = {offset_x, offset_y, int16(weight), counted};
  __syncthreads();
  return Run(shared.notes);
}

// Passes ROWS rows of the map's upstream gradient on to the run threads.
__device__ __forceinline__ void stage_upstream(const Ssim& p, const Column<MapPixel>& map,
                                               const Place& place, int first, Shared& shared) {
  const int height = p.tiling.height;
  if (!within(place.source, p.tiling.width, p.margin)) return;
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const int row = REFLECT && !within(first + r, height) ? mirror(first + r, height) : first + r;
    shared.upstream[r][threadIdx.x] = within(row, height, p.margin) ? Real(map[row]) : 0;
  }
}

__device__ __forceinline__ void march(const Ssim& p, const Arrays& arrays, const Band& band,
                                      Shared& shared) {
  const int height = p.tiling.height;
  const int width = p.tiling.width;
  const int me = threadIdx.x;
  const int top = band.first_row - REACH;
  const Place place(p.tiling, band.strip);
  const Column<const X> x(arrays.x, p.x, place);
  const Column<const Y> y(arrays.y, p.y, place);
  const Column<MapPixel> map(arrays.map, p.map, place, p.margin);
  const Column<X> grad_x(arrays.grad_x, p.grad_x, place);
  const Column<Y> grad_y(arrays.grad_y, p.grad_y, place);

  // A column of zero padding reads the edge and scales it away, which spares each row a test.
  const bool zero = !REFLECT && !within(place.column, width);
  Inputs in = {x, y, height, zero ? 0 : p.scale_x, zero ? 0 : p.scale_y};
  Inputs::Rows next;
  in.load(top, next);
  const Run run = start_band(p, band, place, in, shared);

  StreamFilter<4> moment_filter;
  StreamFilter<SLOPES> slope_filter;
  Tile& tile = shared.tile;
  int slot = 0;
  double total = 0;
  for (int row = top; row < band.end_row + REACH; row += ROWS) {
    slot = slot + 1 < HISTORY ? slot + 1 : 0;

    // Step 1.
    Pair pixels[ROWS];
    in.prepare(row, next, pixels);
    if (HISTORY) shared.history.keep(slot, pixels);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      tile[r][me] = moment_filter.push(p.taps, moments_of(pixels[r]));
    }
    // With gradients, registers are too scarce to hold the next rows through steps 2 and 3.
    const bool warming_up = row + ROWS - top <= 2 * RADIUS;
    if (!GRADIENTS || warming_up) in.load(row + ROWS, next);
    if (warming_up) continue;
    if (READS_MAP) stage_upstream(p, map, place, row - RADIUS, shared);
    __syncthreads();

    // Step 2.
    Cell cells[ROWS];
    const Real loss = run.score(tile, p.taps, p.two_c1, p.two_c2, cells);
    const int scored = row - RADIUS + run.row;
    if (!MAP && band.holds(scored) && within(scored, height, p.margin)) total += loss;
    if (GRADIENTS) run.weigh(weight_at(scored, height, p.margin), shared.upstream[run.row], cells);
    __syncthreads();
    if (!MAP && !GRADIENTS) continue;
    run.write(tile, 1, cells);
    __syncthreads();

    if (WRITES_MAP) {
      Real scores[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        scores[r] = tile[r][me].v[0];
      }
      if (place.owned) store(map, row - RADIUS, band, scores);
      continue;
    }

    // Step 3.
    Cell sums[ROWS];
    run.spread(tile, p.taps, cells, sums);
    __syncthreads();
    run.write(tile, 2, sums);
    Inputs::Rows again;
    if (!HISTORY) in.load(row - REACH, again);
    in.load(row + ROWS, next);
    __syncthreads();

    // Step 4.
    HISTORY ? shared.history.recall(slot, pixels) : in.prepare(row - REACH, again, pixels);
    Real for_x[ROWS], for_y[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const Cell slopes = slope_filter.push(p.taps, tile[r][me]);
      const Real fold = fold_at(row - REACH + r, height) * fold_at(place.column, width);
      for_x[r] = gradient<1>(slopes, pixels[r]) * fold * (MAP ? SLOPE_UNIT * p.scale_x : 1);
      for_y[r] = gradient<-1>(slopes, pixels[r]) * fold * (MAP ? SLOPE_UNIT * p.scale_y : 1);
    }
    if (place.owned) store(grad_x, row - REACH, band, for_x);
    if (place.owned && GRADIENTS == 2) store(grad_y, row - REACH, band, for_y);
  }
  shared.totals[me] += total;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    ssim(const Ssim p, const X* __restrict__ x, const Y* __restrict__ y, MapPixel* __restrict__ map,
         X* __restrict__ grad_x, Y* __restrict__ grad_y, double* __restrict__ partials) {
  Shared& shared = shared_memory<Shared>();
  const Arrays arrays = {x, y, map, grad_x, grad_y};
  shared.totals[threadIdx.x] = 0;
  for_each_band(p.tiling, [&](const Band& band) { march(p, arrays, band, shared); });
  if (MAP) return;
  const double total = block_sum(shared.totals[threadIdx.x], shared.warp_sums);
  if (threadIdx.x == 0) partials[blockIdx.x] = total;
}
