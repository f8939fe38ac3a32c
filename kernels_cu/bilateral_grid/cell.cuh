// How blocks cover images under a bilateral grid, and how a pixel finds its place in the grid.
//
// Four neighbouring columns of nodes enclose a cell, and the pixels in it read no others. A block
// owns a share of one cell's pixels, which are counted row by row through all the images that read
// one grid. So its threads are busy whatever the cell's shape.
//
// Compile-time: X and Guide (the stored types), Real (the working type), INPUTS and OUTPUTS (the
// channels), GUIDED (0 if the guide is x's luma), THREADS.
#ifndef CUPYOPS_CELL_CUH
#define CUPYOPS_CELL_CUH

#include "common/pixel.cuh"

constexpr int CORNERS = 4;
[[maybe_unused]] constexpr int COEFFICIENTS = OUTPUTS * (INPUTS + 1);

__device__ __forceinline__ Real guide_weight(int channel) {
  return channel == 0 ? 0.299 : channel == 1 ? 0.587 : 0.114;
}

struct Strides {
  int64 image, channel, row, column;
};

// The rows or the columns. The arrays may hold only a tile of the whole images.
struct Axis {
  int32 nodes, cells;
  int32 whole;
  int32 first, length;  // of the tile
};

struct Cover {
  Strides x, guide;
  int64 images_per_grid;
  Axis rows, columns;
  int32 levels;
  int32 shares;               // of a cell
  Real x_scale, guide_scale;  // that give integers a range of 1
};

// A cell's pixels along an axis. Pixel i of the whole lies at (i + 1/2) (nodes - 1) / whole.
struct Span {
  int cell;
  int first, length;  // in the tile
  Real start, step;   // of the position in the cell, from 0 to 1

  __device__ __forceinline__ Span(const Axis& axis, int cell) : cell(cell) {
    const auto edge = [&](int c) {
      const int pixel = (int64(2 * axis.whole) * c + axis.cells - 1) / (2 * axis.cells);
      return min(max(pixel - axis.first, 0), axis.length);
    };
    first = edge(cell);
    length = edge(cell + 1) - first;
    const int64 position = int64(2 * (axis.first + first) + 1) * (axis.nodes - 1);
    start = Real(position - int64(2 * axis.whole) * cell) / Real(2 * axis.whole);
    step = Real(axis.nodes - 1) / Real(axis.whole);
  }
};

struct Pixel {
  int64 image;
  int row, column;
  Real down, across;  // its position in the cell
  Real colour[INPUTS];
  Real given_guide;

  __device__ __forceinline__ int64 at(const Strides& s) const {
    return image * s.image + row * s.row + column * s.column;
  }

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

// A value for each corner of a cell: top left, top right, bottom left and bottom right.
struct alignas(16) Corners {
  Real v[CORNERS];
};

__device__ __forceinline__ Corners corner_weights(Real down, Real across) {
  return {{(1 - down) * (1 - across), (1 - down) * across, down * (1 - across), down * across}};
}

// A block's pixels.
struct Share {
  int64 grid;
  Span rows, columns;
  int count = 0;
  int64 first_image;
  unsigned first_row, first_column;  // in the cell

  // Blocks go through the shares of a cell, then the cells of a grid, and then the grids.
  __device__ __forceinline__ Share(const Cover& p, unsigned block)
      : grid(block / p.shares / p.columns.cells / p.rows.cells),
        rows(p.rows, block / p.shares / p.columns.cells % p.rows.cells),
        columns(p.columns, block / p.shares % p.columns.cells) {
    const int64 pixels = p.images_per_grid * rows.length * columns.length;
    // A multiple of a warp, so that only the last share has idle lanes.
    const int64 size = ((pixels + p.shares - 1) / p.shares + WARP - 1) / WARP * WARP;
    const int64 first = block % p.shares * size;
    if (first >= pixels) return;
    count = min(size, pixels - first);
    const int64 row = first / columns.length;
    const int64 image = row / rows.length;
    first_column = first - row * columns.length;
    first_row = row - image * rows.length;
    first_image = grid * p.images_per_grid + image;
  }

  // Pixel n, or the last one if there are not that many, so that loads need no branch.
  __device__ __forceinline__ Pixel load(const Cover& p, int n, const X* x,
                                        const Guide* guide) const {
    const unsigned along = first_column + min(n, count - 1);
    const unsigned below = first_row + along / columns.length;
    const int row = below % rows.length, column = along % columns.length;
    Pixel pixel = {first_image + below / rows.length, rows.first + row, columns.first + column,
                   fma(Real(row), rows.step, rows.start),
                   fma(Real(column), columns.step, columns.start)};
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
