// The proximal steps of cupyops.proximal: each gives argmin f(z) + (z - v)^2 / (2 step) for one
// element. The comparisons are written so that a NaN in v comes out. Inline PTX, as in
// `reciprocal`, would keep the compiler from widening the loads and stores around it.
//
// Compile-time: Real.
#ifndef CUPYOPS_PROX_CUH
#define CUPYOPS_PROX_CUH

#include "common/pixel.cuh"

__device__ __forceinline__ Real square(Real v) {
  return v * v;
}

__device__ __forceinline__ Real prox_zero(Real v) {
  return v;
}

__device__ __forceinline__ Real prox_sum_entries(Real v, Real step) {
  return v - step;
}

__device__ __forceinline__ Real prox_box(Real v, Real lower, Real upper) {
  return v < lower ? lower : v > upper ? upper : v;
}

__device__ __forceinline__ Real prox_nonneg(Real v) {
  return v < 0 ? 0 : v;
}

__device__ __forceinline__ Real prox_masked_nonneg(Real v, Real mask) {
  return mask == 0 ? 0 : prox_nonneg(v);
}

__device__ __forceinline__ Real prox_sum_squares(Real v, Real step) {
  return v / (1 + 2 * step);
}

__device__ __forceinline__ Real prox_norm1(Real v, Real step) {
  return v - prox_box(v, -step, step);
}

__device__ __forceinline__ Real prox_huber(Real v, Real step, Real delta) {
  const Real shrunk = v * (1 / (1 + step));  // whose division many elements can share
  return fabs(v) <= delta * (1 + step) ? shrunk : prox_norm1(v, step * delta);
}

// `squares` is the sum over v's group.
__device__ __forceinline__ Real prox_group_norm1(Real v, Real step, Real squares) {
  const Real kept = 1 - step * rsqrt(squares);
  return v * (squares <= step * step ? 0 : kept);
}

// The positive root of z^2 - (v - step) z - step counts, in the form that does not cancel.
__device__ __forceinline__ Real prox_poisson(Real v, Real step, Real counts) {
  const Real half = (v - step) / 2;
  const Real root = sqrt(half * half + step * counts);
  return half < 0 ? step * counts / (root - half) : half + root;
}

// A weight of 0 drops its element from f, which then stays where the other terms put it.
__device__ __forceinline__ Real unless_dropped(Real weight, Real moved, Real unmoved) {
  return weight == 0 ? unmoved : moved;
}

__device__ __forceinline__ Real quotient(Real a, Real b) {
  return b == 0 ? 0 : a / b;
}

// An element's share of f(z) less its minimum, for a solver's objective.

__device__ __forceinline__ Real value_sum_entries(Real z) {
  return z;
}

__device__ __forceinline__ Real value_sum_squares(Real z) {
  return z * z;
}

__device__ __forceinline__ Real value_norm1(Real z) {
  return fabs(z);
}

// That of the whole group.
__device__ __forceinline__ Real value_group_norm1(Real, Real squares) {
  return sqrt(squares);
}

__device__ __forceinline__ Real value_huber(Real z, Real delta) {
  const Real slope = fabs(z) < delta ? fabs(z) : delta;
  return slope * (fabs(z) - slope / 2);
}

__device__ __forceinline__ Real value_poisson(Real z, Real counts) {
  const Real ratio = prox_nonneg(z) / counts;
  return counts > 0 ? counts * (ratio - 1 - log(ratio)) : prox_nonneg(z);
}

#endif
