// The second stage of a bilateral grid's gradient: each node gathers the partial sums that
// grid_splat.cu left for it, from the shares of up to four cells.
//
// A team of `lanes` threads owns one coefficient of one node. Bound by the launch.
//
// Compile-time: Node (the stored type), Real (the working type), COEFFICIENTS.
#include "common/reduce.cuh"

constexpr int CORNERS = 4;

struct GridGradient {
  int64 strides[5];  // of the gradient's axes: grid, coefficient, level, row and column
  int64 size;
  int32 levels, rows, columns;
  int32 cell_rows, cell_columns;
  int32 shares;  // of a cell
  int32 lanes;
};

extern "C" __global__ void grid_gradient(const GridGradient p, const Real* __restrict__ partials,
                                         Node* __restrict__ gradient) {
  const int64 team = int64(blockIdx.x) * (blockDim.x / p.lanes) + threadIdx.x / p.lanes;
  const int lane = threadIdx.x % p.lanes;
  int64 rest = team;
  const auto next = [&](int n) {
    const int index = rest % n;
    rest /= n;
    return index;
  };
  const int m = next(COEFFICIENTS), level = next(p.levels);
  const int column = next(p.columns), row = next(p.rows);
  const int64 grid = rest;

  double sum = 0;
#pragma unroll
  for (int corner = 0; corner < CORNERS; ++corner) {
    const unsigned y = row - corner / 2, x = column - corner % 2;
    if (team >= p.size || y >= unsigned(p.cell_rows) || x >= unsigned(p.cell_columns)) continue;
    const int64 first = ((grid * p.cell_rows + y) * p.cell_columns + x) * p.shares;
#pragma unroll 4
    for (int share = lane; share < p.shares; share += p.lanes) {
      sum += partials[(((first + share) * p.levels + level) * CORNERS + corner) * COEFFICIENTS + m];
    }
  }
  sum = team_sum(sum, p.lanes);
  if (team >= p.size || lane > 0) return;
  const int64* s = p.strides;
  gradient[grid * s[0] + m * s[1] + level * s[2] + row * s[3] + column * s[4]] = Node(Real(sum));
}
