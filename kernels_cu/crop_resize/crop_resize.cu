// Crops, resizes, flips and normalises images of any sizes, as crop_plan.cu has laid out.
//
// A block owns one tile of one image, for up to LANES channels. It applies the first filter to the
// input lines that the tile needs, a chunk at a time, into shared memory. The second filter adds
// each chunk to sums in registers. In both passes a thread takes one window on SHARE lines, so it
// loads each weight once for them all. The backward pass is this kernel on the transposed filters.
// Bound by instruction issue.
//
// Compile-time: In, Out (stored types; any integer of their size, if pixels are only moved),
// IS_FLOAT (of Out), Wide (the type in which it normalises), Index (int32 unless a stride needs
// more), LANES, CHUNK_SHIFT (a chunk has 2^that cells), and what the header lists.
#include "common/divisor.cuh"
#include "crop_resize/crop_job.cuh"

constexpr int SHARE = 1 << SHARE_SHIFT;
constexpr int BLOCKS = sizeof(Real) == 8 ? 2 : FIXED_POINT ? 4 : 3;  // on a multiprocessor
constexpr int RUN = 256;  // taps that are summed apart, or a long float32 sum would drift

struct CropResize {
  Divisor groups;  // of LANES channels
  int32 channels;
  int32 normalises;
  int64 tiles;  // where they begin in the memory, after the jobs
};

struct Pixel {
  Real v[LANES];
};

// A pixel between the filters. In fixed point it is rounded to bytes, which share a word.
constexpr int WORDS = FIXED_POINT ? 1 : LANES;

struct alignas(WORDS % 2 ? sizeof(Real) : 2 * sizeof(Real)) Cell {
  Real words[WORDS];

  __device__ __forceinline__ void write(const Pixel& sums) {
    Cell cell = {};
#pragma unroll
    for (int c = 0; c < LANES; ++c) {
      if constexpr (FIXED_POINT) {
        cell.words[0] += unsigned(finished(EMPTY_SUM + sums.v[c])) << 8 * c;
      } else {
        cell.words[c] = sums.v[c];
      }
    }
    *this = cell;
  }

  __device__ __forceinline__ Pixel read() const {
    const Cell cell = *this;
    Pixel pixel;
#pragma unroll
    for (int c = 0; c < LANES; ++c) {
      if constexpr (FIXED_POINT) {
        pixel.v[c] = __byte_perm(cell.words[0], 0, 0x4440 + c);
      } else {
        pixel.v[c] = cell.words[c];
      }
    }
    return pixel;
  }
};

// A block's channels of an image, with its axes in the order of the filters.
template <typename T>
struct Planes {
  char* corners[LANES];
  Index per_first, per_second;

  // The lanes after `last` have no channel of their own, and take its.
  __device__ __forceinline__ Planes(const View& view, bool vertical_first, int channel, int last)
      : per_first(vertical_first ? view.row : view.column),
        per_second(vertical_first ? view.column : view.row) {
#pragma unroll
    for (int c = 0; c < LANES; ++c) {
      corners[c] = view.corner + (channel + min(c, last)) * view.channel;
    }
  }

  __device__ __forceinline__ T& at(int first, int second, int lane) const {
    char* line = settled(corners[lane] + multiply_wide(first, per_first));
    return *(T*)(line + multiply_wide(second, per_second));
  }
};

// A thread's part in a pass: one of the filter's outputs in the tile, on SHARE of the lines that
// cross that axis. Neighbouring threads take neighbouring columns.
struct Share {
  int output;
  int first_line, step;

  __device__ __forceinline__ Share(int shift, bool is_horizontal) {
    const int thread = threadIdx.x, team_shift = THREADS_SHIFT - shift;
    output = is_horizontal ? thread & ((1 << shift) - 1) : thread >> team_shift;
    first_line = is_horizontal ? (thread >> shift) * SHARE : thread & ((1 << team_shift) - 1);
    step = is_horizontal ? 1 : 1 << team_shift;
  }

  __device__ __forceinline__ int line(int k) const { return first_line + k * step; }
};

// Adds some of an output's taps to each line's sums. `read(j, k)` gives input j on line k.
template <typename Read>
__device__ __forceinline__ void add_taps(const Filter& filter, int output, Range taps,
                                         const Read& read, Pixel (&sums)[SHARE]) {
  const int stride = TRANSPOSED ? filter.per_input : 1;
  const Real* weight =
      filter.weights + multiply_wide(output, filter.per_output) + multiply_wide(taps.first, stride);
#pragma unroll 1
  for (int j = taps.first; j < taps.end; ++j, weight += stride) {
    const Real w = *settled(weight);
#pragma unroll
    for (int k = 0; k < SHARE; ++k) {
      const Pixel pixel = read(j, k);
#pragma unroll
      for (int c = 0; c < LANES; ++c) {
        if (!skipped(w)) sums[k].v[c] += w * pixel.v[c];
      }
    }
  }
}

// The same, in runs whose sums are added last.
template <typename Read>
__device__ __forceinline__ void add_window(const Filter& filter, int output, Range taps,
                                           const Read& read, Pixel (&sums)[SHARE]) {
  if constexpr (sizeof(Real) == 8 || FIXED_POINT) {
    add_taps(filter, output, taps, read, sums);
  } else {
#pragma unroll 1
    for (int first = taps.first; first < taps.end; first += RUN) {
      Pixel run[SHARE] = {};
      add_taps(filter, output, {first, min(first + RUN, taps.end)}, read, run);
#pragma unroll
      for (int i = 0; i < SHARE * LANES; ++i) {
        sums[i / LANES].v[i % LANES] += run[i / LANES].v[i % LANES];
      }
    }
  }
}

// The inputs under a tile's outputs.
__device__ __forceinline__ Range span_of(const Filter& filter, int start) {
  const int last = min(start + (1 << filter.shift), filter.outputs) - 1;
  return {filter.ranges[start].first, filter.ranges[last].end};
}

// The inputs under an output, which may lie beyond the last.
__device__ __forceinline__ Range taps_of(const Filter& filter, int output) {
  return output < filter.outputs ? filter.ranges[output] : Range{0, 0};
}

// Both filters, into the sums of the thread's share of the second. Every thread must call it.
__device__ __forceinline__ void filter_tile(const Job& job, const Tile& tile,
                                            const Planes<const In>& source, const Share& late,
                                            Pixel (&sums)[SHARE]) {
  const Filter first = job.first, second = job.second;
  const Range lines = span_of(second, tile.second), across = span_of(first, tile.first);
  if (across.first >= across.end) return;
  const bool vertical_first = job.vertical_first;
  const Share early(first.shift, !vertical_first);
  const int early_output = tile.first + early.output, late_output = tile.second + late.output;
  const Range early_taps = taps_of(first, early_output), late_taps = taps_of(second, late_output);

  // Rows of cells lie as those of the image do. A quarter more keeps short ones in different banks.
  const int width = 1 << first.shift, chunk = 1 << (CHUNK_SHIFT - first.shift);
  const int per_output = vertical_first ? chunk : 1;
  const int per_line = vertical_first ? 1 : width + width / 4;
  Cell* cells = &shared_memory<Cell>();

#pragma unroll 1
  for (int start = lines.first; start < lines.end; start += chunk) {
    const int count = min(chunk, lines.end - start);
    if (start > lines.first) __syncthreads();
#pragma unroll 1
    for (int base = 0; base + early.first_line < count;
         base += 1 << (THREADS_SHIFT + SHARE_SHIFT - first.shift)) {
      const auto read = [&](int j, int k) {
        Pixel pixel;
#pragma unroll
        for (int c = 0; c < LANES; ++c) {
          pixel.v[c] = Real(source.at(j, start + min(base + early.line(k), count - 1), c));
        }
        return pixel;
      };
      Pixel between[SHARE] = {};
      add_window(first, early_output, early_taps, read, between);
#pragma unroll
      for (int k = 0; k < SHARE; ++k) {
        const int line = base + early.line(k);
        if (line < count) cells[early.output * per_output + line * per_line].write(between[k]);
      }
    }
    __syncthreads();
    if (late.first_line >= width) continue;
    const auto read = [&](int j, int k) {
      return cells[min(late.line(k), width - 1) * per_output + (j - start) * per_line].read();
    };
    const Range taps = {max(late_taps.first, start), min(late_taps.end, start + count)};
    add_window(second, late_output, taps, read, sums);
  }
}

// A resized value as the result holds it. True divisions give torchvision's bits.
template <typename From, typename To, typename T>
__device__ __forceinline__ To stored(T resized, Wide mean, Wide deviation) {
  if constexpr (!IS_FLOAT) {
    return rounded<To>(resized);
  } else {
    Wide v = Wide(resized);
    if constexpr (HIGHEST<From> > 0) v = Wide(rounded<From>(resized)) / HIGHEST<From>;
    return To((v - mean) / deviation);
  }
}

extern "C" __global__ void __launch_bounds__(1 << THREADS_SHIFT, BLOCKS)
    crop_resize(const CropResize p, const char* __restrict__ memory,
                const float64* __restrict__ numbers) {
  int32 block = blockIdx.x;
  const int channel = p.groups.take(block) * LANES, last = min(p.channels - channel, LANES) - 1;
  const Tile tile = ((const Tile*)(memory + p.tiles))[block];
  if (tile.job < 0) return;
  const Job& job = ((const Job*)memory)[tile.job];
  const Planes<const In> source(job.source, job.vertical_first, channel, last);
  const Share late(job.second.shift, job.vertical_first);

  Pixel sums[SHARE] = {};
  if constexpr (!MOVES) filter_tile(job, tile, source, late, sums);

  const Planes<Out> target(job.target, job.vertical_first, channel, last);
  const int second = tile.second + late.output;
  const int lines = min(1 << job.first.shift, job.first.outputs - tile.first);
  if (second >= job.second.outputs) return;
#pragma unroll
  for (int c = 0; c < LANES; ++c) {
    if (c > last) break;
    const Wide mean = p.normalises && !TRANSPOSED ? numbers[2 * (channel + c)] : 0;
    const Wide deviation = p.normalises ? numbers[2 * (channel + c) + 1] : 1;
#pragma unroll
    for (int k = 0; k < SHARE; ++k) {
      if (late.line(k) >= lines) break;
      const int first = tile.first + late.line(k);
      Out& out = target.at(first, second, c);
      if constexpr (MOVES) {
        const Range row = job.first.ranges[first], column = job.second.ranges[second];
        const bool inside = row.first < row.end && column.first < column.end;
        out =
            stored<In, Out>(inside ? source.at(row.first, column.first, c) : In(), mean, deviation);
      } else {
        out = stored<In, Out>(finished(EMPTY_SUM + sums[k].v[c]), mean, deviation);
      }
    }
  }
}
