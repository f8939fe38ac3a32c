// Separable resampling: out = Wy * in * Wx^T, for banded Wy and Wx (resample_table.cuh).
//
// A block owns ROWS output rows of one tile of a slab (resample_slab.cuh). It filters vertically
// first, a thread for each input column, because those loads coalesce and each then serves all ROWS
// rows. The result stays in shared memory for the horizontal filter, a thread for each output
// column. Either filter can be left out, and the plan may give any axis the role of the rows or
// columns. The backward pass is this kernel on the transposed tables. Bound by memory bandwidth in
// floating point, and by instruction issue on bytes.
//
// resample_weights.cu writes the tables first. For a small image that launch would take as long as
// this one, so with OWN_WEIGHTS each block writes its own part of them, in shared memory.
//
// Compile-time: In, Out (stored types), CHUNK (the input rows whose weights are in shared memory at
// once), WIDE (the columns for each thread of a large tile), BLOCKS (to fit on a multiprocessor),
// and what the headers list.
#include "resize/resample_slab.cuh"
#include "resize/resample_writer.cuh"

// The loads that a thread issues before it uses the first.
constexpr int IN_FLIGHT = 16;

struct Resample {
  Table rows, columns;
  Strides source, target;
  Index channels;
  Divisor tiles, row_groups, slabs, inner, lanes;
  int32 height;  // of the output
  int32 width;
  int32 tile_width;
  int32 wide;  // whether to take WIDE columns for each thread
#if OWN_WEIGHTS
  Axis row_axis, column_axis;
#endif
};

// The input rows of a group of output rows, in the order in which it takes them.
struct RowRange {
  int32 start;
  int32 step;
  int32 count;
};

struct Shared {
  Quad weights[CHUNK * (ROWS / 4)];
  Tile tile;
};

// All that a block's threads have in common.
struct Work {
  Slab<const In> in;
  Slab<Out> out;
  int group;
  int rows;  // of the output, at most ROWS
};

// Finished sums as pixels. In fixed point they are rounded to bytes, between the filters too.
__device__ __forceinline__ void finish(Rows& sums) {
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    sums.v[r] = finished(sums.v[r]);
  }
}

__device__ __forceinline__ void start(Rows& sums) {
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    sums.v[r] = EMPTY_SUM;
  }
}

// Asks the L2 cache for the warp's part of four rows from row `ahead` on, eight lanes a row.
template <int COLUMNS>
__device__ __forceinline__ void prefetch_rows(const Slab<const In>& in, const In* top, int first,
                                              int step, int ahead, int count) {
  const int lane = threadIdx.x % WARP;
  const int row = ahead + lane / 8;
  if (row < count)
    prefetch(&in.at(top, first + step * row) - lane + lane % 8 * (WARP * COLUMNS / 8));
}

// Adds `count` rows, `step` apart and times the weights in shared memory, to each column's sums.
// Unless it is CAREFUL, it also multiplies by the weights of 0.
template <int COLUMNS, bool CAREFUL = true, int BATCH = IN_FLIGHT / COLUMNS>
__device__ __forceinline__ void add_rows(const Slab<const In>& in, const In* top, int first,
                                         int step, int count, const Quad* weights,
                                         Rows (&sums)[COLUMNS]) {
#pragma unroll 1
  for (int done = 0; done < count; done += BATCH) {
    In pixels[BATCH][COLUMNS];
#pragma unroll
    for (int j = 0; j < BATCH; ++j) {
#pragma unroll
      for (int k = 0; k < COLUMNS; ++k) {
        pixels[j][k] = (&in.at(top, first + step * min(done + j, count - 1)))[k * WARP];
      }
    }
    if (COLUMNS > 1 && !FIXED_POINT)
      prefetch_rows<COLUMNS>(in, top, first, step, done + 2 * BATCH, count);
#pragma unroll
    for (int j = 0; j < BATCH; ++j) {
#pragma unroll
      for (int q = 0; q < ROWS / 4; ++q) {
        const Quad w = weights[(done + j) * (ROWS / 4) + q];
        // In a downscale, an input row lies under only a few of the output rows.
        if (COLUMNS > 1 && w.v[0] == 0 && w.v[1] == 0 && w.v[2] == 0 && w.v[3] == 0) continue;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (CAREFUL && skipped(w.v[i])) continue;
#pragma unroll
          for (int k = 0; k < COLUMNS; ++k) {
            sums[k].v[4 * q + i] += w.v[i] * Real(pixels[j][k]);
          }
        }
      }
    }
  }
}

// The same for one column of a small image. Testing each weight takes as long as using it, so that
// is done only if a sum comes out as NaN.
__device__ __forceinline__ void add_rows_quickly(const Slab<const In>& in, const In* top,
                                                 RowRange range, const Quad* weights,
                                                 Rows (&sums)[1]) {
  if (range.count <= IN_FLIGHT / 2) {
    add_rows<1, false, IN_FLIGHT / 2>(in, top, range.start, range.step, range.count, weights, sums);
  } else {
    add_rows<1, false>(in, top, range.start, range.step, range.count, weights, sums);
  }
  Real all = 0;
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    all += sums[0].v[r];
  }
  if (all == all) return;
  start(sums[0]);
  add_rows<1, true, 1>(in, top, range.start, range.step, range.count, weights, sums);
}

// Copies a group's weights, from input row `done` on, into shared memory. Every thread must call
// it.
__device__ __forceinline__ void stage_weights(const Resample& p, const Part& part, int done,
                                              Shared& shared) {
  const Quad* weights = part.weights + done * (ROWS / 4);
#pragma unroll 1
  for (int i = threadIdx.x; i < min(p.rows.depth - done, CHUNK) * (ROWS / 4); i += blockDim.x) {
    shared.weights[i] = weights[i];
  }
  __syncthreads();
}

// A window of more than CHUNK rows. Each chunk's sum is added in float64, or the total would drift.
__device__ __forceinline__ void add_long_window(const Resample& p, const Work& work,
                                                const Part& part, RowRange range, const In* top,
                                                Shared& shared, Rows& sums) {
  double totals[ROWS] = {};
  for (int done = 0; done < range.count; done += CHUNK) {
    __syncthreads();
    stage_weights(p, part, done, shared);
    Rows parts[1] = {};
    const int count = min(range.count - done, CHUNK);
    add_rows(work.in, top, range.start + range.step * done, range.step, count, shared.weights,
             parts);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      totals[r] += parts[0].v[r];
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    sums.v[r] += Real(totals[r]);
  }
}

// Filters `cells` cells vertically, COLUMNS for each thread at a time, into the tile or the output.
// More than one column needs cells that are adjacent in memory.
template <int COLUMNS>
__device__ __forceinline__ void filter_vertically(const Resample& p, const Work& work,
                                                  const Part& part, int cells, Shared& shared) {
  const Span span = p.rows.outputs ? *part.span : Span{};
  const bool upwards = work.group % 2;
  const RowRange range = {upwards ? span.end - 1 : span.first, upwards ? -1 : 1,
                          span.end - span.first};
  if (p.rows.outputs && !OWN_WEIGHTS) stage_weights(p, part, 0, shared);
  const Quad* weights = OWN_WEIGHTS ? part.weights : shared.weights;
#pragma unroll 1
  for (int base = 0; base < cells; base += blockDim.x * COLUMNS) {
    const int own = base + threadIdx.x / WARP * WARP * COLUMNS;
    const bool long_window = COLUMNS == 1 && !OWN_WEIGHTS && range.count > CHUNK;
    if (own >= cells && !long_window) break;
    // The last warp moves back, so that its loads need no test.
    const int lane = threadIdx.x % WARP;
    const int mine = COLUMNS == 1 ? own + lane : min(own, cells - WARP * COLUMNS) + lane;
    const In* top = work.in.top(min(mine, cells - 1));
    Rows sums[COLUMNS];
#pragma unroll
    for (int k = 0; k < COLUMNS; ++k) {
      start(sums[k]);
    }
    if (p.rows.outputs) {
      if constexpr (OWN_WEIGHTS && COLUMNS == 1) {
        add_rows_quickly(work.in, top, range, weights, sums);
      } else if (!long_window) {
        add_rows(work.in, top, range.start, range.step, range.count, weights, sums);
      }
      if constexpr (COLUMNS == 1) {
        if (long_window) add_long_window(p, work, part, range, top, shared, sums[0]);
      }
#pragma unroll
      for (int k = 0; k < COLUMNS; ++k) {
        finish(sums[k]);
      }
    } else {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k) {
          sums[k].v[r] =
              Real((&work.in.at(top, work.group * ROWS + min(r, work.rows - 1)))[k * WARP]);
        }
      }
    }
#pragma unroll
    for (int k = 0; k < COLUMNS; ++k) {
      const int cell = mine + k * WARP;
      if (COLUMNS == 1 ? cell >= cells : cell < own) continue;
      p.columns.outputs ? shared.tile.write(cell, sums[k])
                        : work.out.store(cell, sums[k], work.rows);
    }
  }
}

// Filters the tile along its rows, into `cells` cells of the output. Weights
// are loaded one use ahead, since they come from the L2 cache.
__device__ __forceinline__ void filter_horizontally(const Resample& p, const Work& work,
                                                    const Part& part, const Span& span, int cells,
                                                    Tile& tile) {
  const Quad* weights = part.weights;
  const int32* firsts = part.firsts;
  int column = work.out.column_of(min(int(threadIdx.x), cells - 1));
  int next_first = firsts[column];
  Quad next = weights[column];
  __syncthreads();
#pragma unroll 1
  for (int cell = threadIdx.x; cell < cells; cell += blockDim.x) {
    int from = cell + (span.start_of(next_first) - span.first - column) * p.lanes.value;
    const Quad* mine = weights + column;
    column = work.out.column_of(min(cell + int(blockDim.x), cells - 1));
    next_first = firsts[column];
    Rows sums;
    start(sums);
#pragma unroll 1
    for (int left_over = span.taps; left_over > 0; left_over -= 4) {
      const Quad w = next;
      mine += p.columns.pitch;
      next = *(left_over > 4 ? mine : weights + column);
#pragma unroll
      for (int i = 0; i < 4; ++i, from += p.lanes.value) {
        if (i >= left_over) break;
        const Rows pixels = tile.read(from);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
          if (!skipped(w.v[i])) sums.v[r] += w.v[i] * pixels.v[r];
        }
      }
    }
    finish(sums);
    work.out.store(cell, sums, work.rows);
  }
}

#if OWN_WEIGHTS
// Every thread must call it.
__device__ __forceinline__ void write_weights(const Writer<true>& rows,
                                              const Writer<false>& columns) {
  if (rows.table.outputs) rows.clear();
  if (columns.table.outputs) columns.clear();
  __syncthreads();
  if (rows.table.outputs) rows.find_inputs();
  if (columns.table.outputs) columns.find_inputs();
  __syncthreads();
  if (rows.table.outputs) rows.write(nullptr);
  if (columns.table.outputs) columns.write(nullptr);
  __syncthreads();
}
#endif

extern "C" __global__ void __launch_bounds__(256, BLOCKS)
    resample(const Resample p, const In* __restrict__ source, Out* __restrict__ target,
             const char* __restrict__ tables) {
  Shared& shared = shared_memory<Shared>();
  int32 outer = blockIdx.x;
  const int tile = p.tiles.take(outer), left = tile * p.tile_width;
  const int group = p.row_groups.take(outer);
  const Index channel = Index(p.slabs.take(outer)) * int(p.lanes.value);
  const int inner = p.inner.take(outer);
  const auto corner = [&](const Strides& s, int column) {
    return outer * s.outer + inner * s.inner + channel * s.channel + column * s.column;
  };

#if OWN_WEIGHTS
  const Part rows(p.rows, (char*)&shared, 0, true), columns(p.columns, (char*)&shared, 0, false);
  write_weights({p.row_axis, p.rows, rows, group}, {p.column_axis, p.columns, columns, tile});
#else
  const Part rows(p.rows, tables, group, true), columns(p.columns, tables, tile, false);
#endif

  const int count = min(p.tile_width, p.width - left);
  const Span span = p.columns.outputs ? *columns.span : Span{left, left + count, 1};
  const int cells = (span.end - span.first) * p.lanes.value;
  const int channels = int(min(p.channels - channel, Index(p.lanes.value)));
  const Index top = Index(group) * ROWS * p.target.row;
  const Work work = {{source + corner(p.source, span.first), p.source, p.lanes, channels},
                     {target + (corner(p.target, left) + top), p.target, p.lanes, channels},
                     group,
                     min(p.height - group * ROWS, ROWS)};

  if (!OWN_WEIGHTS && p.wide && cells >= WARP * WIDE) {
    filter_vertically<WIDE>(p, work, rows, cells, shared);
  } else {
    filter_vertically<1>(p, work, rows, cells, shared);
  }
  if (!p.columns.outputs) return;
  filter_horizontally(p, work, columns, span, count * p.lanes.value, shared.tile);
}
