// How blocks cover images under a bilateral grid, and how a pixel finds its place in the grid.
//
// Four neighbouring columns of nodes enclose a cell, and the pixels in it read no others. A block
// owns a share of one cell's runs, which are a few pixels down a column. Runs are counted strip by
// strip through all the images that read one grid. So threads are busy whatever the cell's shape.
//
// Compile-time: X and Guide (the stored types), Real (the working type), INPUTS and OUTPUTS (the
// channels), GUIDED (0 if the guide is x's luma), THREADS.
#ifndef CUPYOPS_CELL_CUH
#define CUPYOPS_CELL_CUH

#include "common/divisor.cuh"
#include "common/pixel.cuh"

constexpr int COEFFICIENTS = OUTPUTS * (INPUTS + 1);

__device__ __forceinline__ Real guide_weight(int channel) {
  return channel == 0 ? 0.299 : channel == 1 ? 0.587 : 0.114;
}

struct Strides {
  int64 image, channel, row, column;
};

// The rows or the columns. The arrays may hold only a tile of the whole images.
struct Axis {
  double cell_length, edge_offset;  // in pixels; see Span
  Divisor cells;
  int32 nodes, whole;
  int32 first, length;  // of the tile
  Real half_step;       // 1 / (2 whole)
};

struct Cover {
  Strides x, guide;
  int64 images_per_grid;
  Axis rows, columns;
  Divisor shares;    // of a cell
  int32 share_size;  // in runs
  int32 levels;
  Real x_scale, guide_scale;  // that give integers a range of 1
};

// A cell's pixels along an axis. Pixel i of the whole lies at (i + 1/2) (nodes - 1) / whole.
//
// So cell c begins at pixel (2 whole c + cells - 1) / (2 cells), rounded down. A block of a small
// cell would spend longer on such divisions than on its pixels, so this multiplies in float64. With
// 1/2 more in the numerator, no quotient is within a rounding error of a whole number.
struct Span {
  int cell;
  int first, length;  // in the tile
  Real start, step;   // of the position in the cell, from 0 to 1

  __device__ __forceinline__ Span(const Axis& axis, int cell) : cell(cell) {
    const auto edge = [&](int c) {
      const int pixel = fma(double(c), axis.cell_length, axis.edge_offset);
      return min(max(pixel - axis.first, 0), axis.length);
    };
    first = edge(cell);
    length = edge(cell + 1) - first;
    const int64 position = int64(2 * (axis.first + first) + 1) * (axis.nodes - 1);
    start = Real(position - int64(2 * axis.whole) * cell) * axis.half_step;
    step = Real(2 * (axis.nodes - 1)) * axis.half_step;
  }

  __device__ __forceinline__ Real position(int pixel) const {
    return fma(Real(pixel - first), step, start);
  }
};

struct Place {
  int64 image;
  int row, column;

  __device__ __forceinline__ int64 at(const Strides& s) const {
    return image * s.image + row * s.row + column * s.column;
  }
};

struct Pixel : Place {
  Real down, across;  // its position in the cell
  Real colour[INPUTS];
  Real given_guide;

  __device__ __forceinline__ Real guide() const {
    if (GUIDED) return given_guide;
    Real sum = -0.0;
#pragma unroll
    for (int c = 0; c < INPUTS; ++c) {
      sum = fma(guide_weight(c), colour[c], sum);
    }
    return sum;
  }
};

// Where a guide lies between two levels. NaN takes the first two, and stays in `up`.
struct Depth {
  int level;
  Real up;

  __device__ __forceinline__ Depth(Real guide, int levels) {
    const Real position = (guide < 0 ? 0 : guide > 1 ? 1 : guide) * (levels - 1);
    level = position >= 1 ? min(int(position), levels - 2) : 0;
    up = position - level;
  }
};

// A block's runs.
struct Share {
  int index;  // in the cell
  Span columns, rows;
  int64 grid;
  int run, strips;  // a run's pixels, and the runs in a column of the cell
  int count = 0;
  int64 first_image;
  unsigned first_strip, first_column;  // in the cell

  // Blocks go through the shares of a cell, then the cells of a grid, and then the grids.
  __device__ __forceinline__ Share(const Cover& p, int block, int run)
      : index(p.shares.take(block)),
        columns(p.columns, p.columns.cells.take(block)),
        rows(p.rows, p.rows.cells.take(block)),
        grid(block),
        run(run),
        strips((rows.length + run - 1) / unsigned(run)) {
    const int64 runs = p.images_per_grid * strips * columns.length;
    const int64 first = int64(index) * p.share_size;
    if (first >= runs) return;
    count = min(int64(p.share_size), runs - first);
    const int64 strip = first / columns.length;
    const int64 image = strip / strips;
    first_column = first - strip * columns.length;
    first_strip = strip - image * strips;
    first_image = grid * p.images_per_grid + image;
  }

  // The top of run n, or of the last one if there are not that many, so that loads need no branch.
  __device__ __forceinline__ Place top(int n) const {
    const unsigned along = first_column + min(n, count - 1);
    const unsigned strip = first_strip + along / columns.length;
    const int row = strip % strips * run, column = along % columns.length;
    return {first_image + strip / strips, rows.first + row, columns.first + column};
  }

  // The row after a run's last.
  __device__ __forceinline__ int end(const Place& top) const {
    return min(top.row + run, rows.first + rows.length);
  }

  __device__ __forceinline__ Pixel load(const Cover& p, const Place& place, const X* x,
                                        const Guide* guide) const {
    Pixel pixel = {place, rows.position(place.row), columns.position(place.column)};
    x += pixel.at(p.x);
#pragma unroll
    for (int c = 0; c < INPUTS; ++c) {
      pixel.colour[c] = Real(x[c * p.x.channel]);
      if (HIGHEST<X>) pixel.colour[c] *= p.x_scale;
    }
    if (GUIDED) pixel.given_guide = Real(guide[pixel.at(p.guide)]);
    if (GUIDED && HIGHEST<Guide>) pixel.given_guide *= p.guide_scale;
    return pixel;
  }
};

#endif
