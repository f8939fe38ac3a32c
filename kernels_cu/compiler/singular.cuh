// The singular values of a small matrix, in one thread's registers.
//
// Hestenes's method rotates pairs of rows until all are orthogonal. Their lengths are then the
// singular values. Unlike the eigenvalues of A A^T, the small ones keep their digits.
//
// Compile-time: Real.
#ifndef CUPYOPS_SINGULAR_CUH
#define CUPYOPS_SINGULAR_CUH

#include "common/pixel.cuh"

template <int ROWS, int COLUMNS>
struct Matrix {
  Real entries[ROWS * COLUMNS];

  __device__ Real operator[](int offset) const { return entries[offset]; }
  __device__ Real& at(int row, int column) { return entries[row * COLUMNS + column]; }

  __device__ Real dot(int a, int b) {
    Real sum = 0;
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j)
      sum += at(a, j) * at(b, j);
    return sum;
  }

  __device__ void rotate(int a, int b, Real cosine, Real sine) {
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j) {
      const Real first = at(a, j);
      at(a, j) = cosine * first - sine * at(b, j);
      at(b, j) = sine * first + cosine * at(b, j);
    }
  }
};

// Replaces `rows` by Q times them, which are orthogonal, and returns the rotation Q.
template <int ROWS, int COLUMNS>
__device__ __forceinline__ Matrix<ROWS, ROWS> orthogonalise(Matrix<ROWS, COLUMNS>& rows) {
  constexpr int MOST_SWEEPS = ROWS > 2 ? 8 : 2;
  constexpr Real ROUNDING = sizeof(Real) == 4 ? 0x1p-22 : 0x1p-51;
  Matrix<ROWS, ROWS> rotation = {};
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    rotation.at(i, i) = 1;
  bool has_turned = true;
#pragma unroll 1
  for (int sweep = 0; sweep < MOST_SWEEPS && has_turned; ++sweep) {
    has_turned = false;
#pragma unroll
    for (int a = 0; a < ROWS; ++a) {
#pragma unroll
      for (int b = a + 1; b < ROWS; ++b) {
        const Real first = rows.dot(a, a), second = rows.dot(b, b), mixed = rows.dot(a, b);
        if (fabs(mixed) <= ROUNDING * sqrt(first) * sqrt(second)) continue;
        const Real ratio = (second - first) / (2 * mixed);
        const Real tangent = (ratio < 0 ? -1 : 1) / (fabs(ratio) + sqrt(1 + ratio * ratio));
        const Real cosine = 1 / sqrt(1 + tangent * tangent);
        rows.rotate(a, b, cosine, tangent * cosine);
        rotation.rotate(a, b, cosine, tangent * cosine);
        has_turned = true;
      }
    }
  }
  return rotation;
}

// The entries come row by row.
template <int ROWS, int COLUMNS, typename... Entries>
__device__ __forceinline__ Real singular_sum(Entries... entries) {
  Matrix<ROWS, COLUMNS> rows = {{entries...}};
  orthogonalise(rows);
  Real sum = 0;
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    sum += sqrt(rows.dot(i, i));
  return sum;
}

template <int ROWS, int COLUMNS, typename... Entries>
__device__ __forceinline__ Matrix<ROWS, COLUMNS> singular_shrunk(Real step, Entries... entries) {
  Matrix<ROWS, COLUMNS> rows = {{entries...}}, result = {};
  Matrix<ROWS, ROWS> rotation = orthogonalise(rows);
#pragma unroll
  for (int k = 0; k < ROWS; ++k) {
    const Real value = sqrt(rows.dot(k, k));
    const Real share = value <= step ? 0 : 1 - step / value;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j)
        result.at(i, j) += share * rotation.at(k, i) * rows.at(k, j);
    }
  }
  return result;
}

// The gradient of a matrix A, given its entries and then those of the gradient U of the result.
//
// The result is g(A A^T) A, for g = max(1 - step / value, 0), and its derivative is symmetric. In
// the basis of the orthogonal rows, g changes by its divided differences times U A^T + A U^T.
template <int ROWS, int COLUMNS, typename... Entries>
__device__ __forceinline__ Matrix<ROWS, COLUMNS> singular_pulled(Real step, Entries... entries) {
  const Matrix<2 * ROWS, COLUMNS> given = {{entries...}};
  Matrix<ROWS, COLUMNS> rows, turned = {}, result = {};
#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS; ++i)
    rows.entries[i] = given[i];
  Matrix<ROWS, ROWS> rotation = orthogonalise(rows);
  Real values[ROWS];
#pragma unroll
  for (int k = 0; k < ROWS; ++k) {
    values[k] = sqrt(rows.dot(k, k));
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i)
      turned.at(k, i % COLUMNS) += rotation.at(k, i / COLUMNS) * given[ROWS * COLUMNS + i];
  }
#pragma unroll
  for (int k = 0; k < ROWS * ROWS; ++k) {
    const int own = k / ROWS, other = k % ROWS;
    const Real high = fmax(values[own], values[other]), low = fmin(values[own], values[other]);
    if (high <= step) continue;
    Real change = 0;
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j)
      change += turned.at(own, j) * rows.at(other, j) + rows.at(own, j) * turned.at(other, j);
    change *= (low > step ? step / low : (high - step) / (high - low)) / (high * (high + low));
    const Real share = own == other ? 1 - step / high : 0;
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) {
      const int j = i % COLUMNS;
      result.entries[i] +=
          rotation.at(own, i / COLUMNS) * (change * rows.at(other, j) + share * turned.at(own, j));
    }
  }
  return result;
}

#endif
