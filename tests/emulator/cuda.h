// Just enough CUDA for g++ to build our kernels, which fibres.cpp then runs.
#include <stdlib.h>
#include <string.h>

#include "fibres.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)

namespace emulator {

// Runs a grid, and returns what went wrong or null. The arguments are a struct and then pointers.
template <auto KERNEL, typename Parameters, typename... Pointers>
const char* launch(void (*)(Parameters, Pointers...), int blocks, int threads, size_t shared_bytes,
                   size_t parameter_bytes, size_t pointers, void** values, bool backwards) {
  if (parameter_bytes != sizeof(Parameters)) return "a struct of the wrong size";
  if (pointers != sizeof...(Pointers)) return "the wrong number of arguments";
  const auto thread = [](void** next) {
    struct Call {  // braces evaluate their arguments in order
      Call(const Parameters& p, Pointers... rest) { KERNEL(p, rest...); }
    } call{*static_cast<Parameters*>(*next++), static_cast<Pointers>(*next++)...};
  };
  return run_grid(thread, values, blocks, threads, shared_bytes, backwards);
}

template <typename Parameters, typename... Pointers>
Parameters parameters_of(void (*)(Parameters, Pointers...));

}  // namespace emulator

#define HAS_MEMBER(kernel, member, offset) \
  static_assert(__builtin_offsetof(decltype(emulator::parameters_of(kernel)), member) == offset);

#define EMULATE(kernel)                                                                      \
  extern "C" const char* emulate(int blocks, int threads, size_t shared_bytes, size_t bytes, \
                                 size_t pointers, void** values, bool backwards) {           \
    return emulator::launch<kernel>(kernel, blocks, threads, shared_bytes, bytes, pointers,  \
                                    values, backwards);                                      \
  }

#define __syncthreads() emulator::barrier(__LINE__, 0)
#define __syncthreads_or(vote) emulator::barrier(__LINE__, vote)

using emulator::from_lane;

#define __shfl_xor_sync(mask, v, distance) from_lane(v, threadIdx.x % 32 ^ (distance))
#define __shfl_up_sync(mask, v, distance) from_lane(v, int(threadIdx.x % 32) - (distance))
#define __shfl_down_sync(mask, v, distance) from_lane(v, threadIdx.x % 32 + (distance))

static void __syncwarp() {
  __shfl_xor_sync(0, 0, 0);
}

template <typename T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
T max(T a, T b) {
  return a < b ? b : a;
}

static void atomicMin(unsigned* address, unsigned v) {
  *address = min(*address, v);
}

static void atomicMax(int* address, int v) {
  *address = max(*address, v);
}

// Products that are rounded, and never fused with a sum.
template <typename T>
T rounded_product(T a, T b) {
  const volatile T product = a * b;
  return product;
}

template <typename T>
T fma(T a, T b, T c) {
  return sizeof(T) == 4 ? __builtin_fmaf(a, b, c) : __builtin_fma(a, b, c);
}

template <typename T>
T fmax(T a, T b) {
  return __builtin_fmax(a, b);
}
template <typename T>
T fmin(T a, T b) {
  return __builtin_fmin(a, b);
}

template <typename T>
T fabs(T v) {
  return __builtin_fabs(v);
}

template <typename T>
T floor(T v) {
  return __builtin_floor(v);
}

template <typename T>
T ceil(T v) {
  return __builtin_ceil(v);
}

template <typename T>
T log(T v) {
  return __builtin_log(v);
}

template <typename T>
T sqrt(T v) {
  return __builtin_sqrt(v);
}

template <typename T>
T rsqrt(T v) {
  return 1 / __builtin_sqrt(v);
}

static unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  }
  return result;
}

static int __float2int_rn(float v) {
  return v == v ? int(__builtin_rintf(v)) : 0;
}

static unsigned __double2uint_ru(double v) {
  return v > 0 ? unsigned(fmin(__builtin_ceil(v), 4294967295.0)) : 0;
}

#define __float2uint_ru(v) __double2uint_ru(v)
#define __double2int_rn(v) int(__builtin_rint(v))
#define __clz(v) ((v) ? __builtin_clz(v) : 32)
#define __double2int_rd(v) int(__builtin_floor(v))
#define __dmul_rn(a, b) rounded_product<double>(a, b)
#define __double_as_longlong(v) __builtin_bit_cast(long long, v)
#define __longlong_as_double(v) __builtin_bit_cast(double, v)
#define sin(v) __builtin_sin(v)
#define cos(v) __builtin_cos(v)
#define pow(a, b) __builtin_pow(a, b)
#define exp(v) __builtin_exp(v)
#define exp2(v) __builtin_exp2(v)
#define __float_as_uint(v) __builtin_bit_cast(unsigned, v)
#define __uint_as_float(v) __builtin_bit_cast(float, v)

// In place of intrinsics.cuh.
#define CUPYOPS_INTRINSICS_CUH

template <typename T>
T& shared_memory() {
  return *reinterpret_cast<T*>(emulator::shared);
}

static long long multiply_wide(int a, int b) {
  return static_cast<long long>(a) * b;
}

template <typename T>
T* settled(T* address) {
  return address;
}

template <typename T>
T* aligned(T* address) {
  if (reinterpret_cast<size_t>(address) % 16) emulator::error = "an array that is not aligned";
  return address;
}

template <typename T>
T unknown(T v) {
  return v;
}

template <typename T>
T unless_zero(T test, T v) {
  return test == 0 ? 0 : v;
}

static void prefetch(const void* address) {
  *static_cast<const volatile char*>(address);
}

static float reciprocal(float v) {
  return 1 / v;
}

static float magnitude(float v) {
  return __builtin_fabsf(v);
}

static float saturated(float v) {
  return fmin(fmax(v, 0.0f), 1.0f);
}

// Without the rounding toward 0, but for what it does to an overflow.
template <typename T>
T capped_fma(T a, T b, T c) {
  const T most = sizeof(T) == 4 ? __FLT_MAX__ : __DBL_MAX__, sum = fma(a, b, c);
  const bool are_finite = __builtin_isfinite(a) && __builtin_isfinite(b) && __builtin_isfinite(c);
  return are_finite ? fmin(fmax(sum, -most), most) : sum;
}

static float square_root(float v) {
  return __builtin_sqrtf(v);
}

static float power_of_two(float v) {
  return __builtin_exp2f(v);
}

static float half_bits_to_float(unsigned short bits) {
  return __builtin_bit_cast(_Float16, bits);
}

static unsigned short float_to_half_bits(float v) {
  return __builtin_bit_cast(unsigned short, _Float16(v));
}
