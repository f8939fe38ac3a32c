// The first step of filtered backprojection: it weights each pixel of a sinogram, and convolves
// each line of columns with a symmetric filter. The transpose applies the weights last.
//
// The filter is as long as a line, but a direct sum still costs less than the backprojection that
// follows, and needs no padded or complex copy. A block owns THREADS columns of LINES lines, and
// takes their inputs through shared memory. Bound by instruction issue.
//
// Compile-time: In and Out (the stored types), Real (the working type), THREADS, LINES, TRANSPOSED.
#include "common/pixel.cuh"

constexpr Real QUARTER_TURN = 1.5707963267948966;

struct Strides {
  int64 item, view, row, column;
};

struct RampFilter {
  Strides in, out;
  int64 lines;
  int32 views, rows, columns;
  Real overscan;  // half of what a short scan has beyond half a turn
  int32 is_short;
};

// ops/projection/filtering.py makes the table, which has these one after the other.
struct Tables {
  const Real *taps, *tangents, *fan_angles;  // for each column
  const Real* row_tangents;
  const Real *weights, *from_start, *to_end;  // for each view

  __device__ Tables(const RampFilter& p, const Real* table)
      : taps(table),
        tangents(taps + p.columns),
        fan_angles(tangents + p.columns),
        row_tangents(fan_angles + p.columns),
        weights(row_tangents + p.rows),
        from_start(weights + p.views),
        to_end(from_start + p.views) {}
};

struct Line {
  int64 in, out;
  int view, row;
};

struct Shared {
  alignas(16) Real inputs[THREADS][LINES + 4];  // padded against bank conflicts
  Line lines[LINES];
};

// Parker's weight near one end of a short scan, which rises from 0 to 1 over `width`.
__device__ __forceinline__ Real taper(Real distance, Real width) {
  const Real sine = distance < width ? Real(sin(QUARTER_TURN * distance / width)) : 1;
  return sine * sine;
}

__device__ __forceinline__ Real weight_at(const RampFilter& p, const Tables& t, const Line& line,
                                          int column) {
  const Real across = t.tangents[column], up = t.row_tangents[line.row];
  const Real weight = t.weights[line.view] * rsqrt(fma(across, across, fma(up, up, Real(1))));
  if (!p.is_short) return weight;
  return weight * taper(t.from_start[line.view], 2 * (p.overscan + t.fan_angles[column])) *
         taper(t.to_end[line.view], 2 * (p.overscan - t.fan_angles[column]));
}

extern "C" __global__ void __launch_bounds__(THREADS)
    ramp_filter(const RampFilter p, const Real* __restrict__ table, const In* __restrict__ in,
                Out* __restrict__ out) {
  Shared& shared = shared_memory<Shared>();
  const Tables tables(p, table);
  const unsigned tiles = (p.columns + THREADS - 1) / THREADS;
  const int column = blockIdx.x % tiles * THREADS + threadIdx.x;
  const int64 first_line = int64(blockIdx.x / tiles) * LINES;
  if (threadIdx.x < LINES) {
    const int64 line = min(first_line + threadIdx.x, p.lines - 1), item = line / p.rows / p.views;
    const int row = line % p.rows, view = line / p.rows % p.views;
    const auto start = [&](const Strides& s) {
      return item * s.item + view * s.view + row * s.row;
    };
    shared.lines[threadIdx.x] = {start(p.in), start(p.out), view, row};
  }

  Real sums[LINES] = {};
  for (int first = 0; first < p.columns; first += THREADS) {
    __syncthreads();
    const int source = min(first + int(threadIdx.x), p.columns - 1);
#pragma unroll 4
    for (int i = 0; i < LINES; ++i) {
      const Line line = shared.lines[i];
      const Real weight = TRANSPOSED ? 1 : weight_at(p, tables, line, source);
      shared.inputs[threadIdx.x][i] = weight * Real(in[line.in + source * p.in.column]);
    }
    __syncthreads();
    const int count = column < p.columns ? min(p.columns - first, THREADS) : 0;
#pragma unroll 4
    for (int k = 0; k < count; ++k) {
      const Real tap = tables.taps[max(column - first - k, first + k - column)];
#pragma unroll
      for (int i = 0; i < LINES; ++i) {
        sums[i] = fma(tap, shared.inputs[k][i], sums[i]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < LINES; ++i) {
    if (column >= p.columns || first_line + i >= p.lines) break;
    const Line line = shared.lines[i];
    const Real weight = TRANSPOSED ? weight_at(p, tables, line, column) : 1;
    out[line.out + column * p.out.column] = Out(weight * sums[i]);
  }
}
