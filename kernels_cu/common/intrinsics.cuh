// What has no form in plain C++. The emulator replaces this header, and only this one.
#ifndef CUPYOPS_INTRINSICS_CUH
#define CUPYOPS_INTRINSICS_CUH

// The block's dynamic shared memory.
template <typename T>
__device__ __forceinline__ T& shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

// a * b in 64 bits. Left to itself, the compiler widens a factor that a loop does not change, and
// then an address takes four instructions instead of one.
__device__ __forceinline__ long long multiply_wide(int a, int b) {
  long long result;
  asm("mul.wide.s32 %0, %1, %2;" : "=l"(result) : "r"(a), "r"(b));
  return result;
}

// The same global address, which the compiler may no longer take apart. It would otherwise turn
// the constant offsets from an address of bytes into additions.
template <typename T>
__device__ __forceinline__ T* settled(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// The same address, which is a multiple of 16. Knowing that, the compiler widens loads and stores.
template <typename T>
__device__ __forceinline__ T* aligned(T* address) {
  return static_cast<T*>(__builtin_assume_aligned(address, 16));
}

// The same number, of which the compiler knows nothing more.
__device__ __forceinline__ int unknown(int v) {
  asm volatile("" : "+r"(v));
  return v;
}

__device__ __forceinline__ long long unknown(long long v) {
  asm volatile("" : "+l"(v));
  return v;
}

// v, or 0 if `test` is 0, in a way that the compiler cannot turn into a branch.
__device__ __forceinline__ float unless_zero(float test, float v) {
  asm("{ .reg .pred p; setp.neu.f32 p, %1, 0.0; selp.f32 %0, %0, 0.0, p; }" : "+f"(v) : "f"(test));
  return v;
}

__device__ __forceinline__ double unless_zero(double test, double v) {
  asm("{ .reg .pred p; setp.neu.f64 p, %1, 0.0; selp.f64 %0, %0, 0.0, p; }" : "+d"(v) : "d"(test));
  return v;
}

// Asks for an address to be brought into the L2 cache.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// 1 / v to one unit in the last place, in one instruction.
__device__ __forceinline__ float reciprocal(float v) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(v));
  return result;
}

// |v| at no cost. Under CuPy's -ftz, fabs takes an instruction of its own.
__device__ __forceinline__ float magnitude(float v) {
  float result;
  asm("abs.f32 %0, %1;" : "=f"(result) : "f"(v));
  return result;
}

// v within 0 and 1, at no cost.
__device__ __forceinline__ float saturated(float v) {
  return __saturatef(v);
}

// a * b + c, rounded toward 0 at no cost. So an overflow gives the largest number, not infinity.
__device__ __forceinline__ float capped_fma(float a, float b, float c) {
  return __fmaf_rz(a, b, c);
}

__device__ __forceinline__ double capped_fma(double a, double b, double c) {
  return __fma_rz(a, b, c);
}

// The square root to two units in the last place, in one instruction.
__device__ __forceinline__ float square_root(float v) {
  float result;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(v));
  return result;
}

// 2^v to two units in the last place, in one instruction.
__device__ __forceinline__ float power_of_two(float v) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(v));
  return result;
}

// The 16-bit conversions are spelt out because cuda_fp16.h and cuda_bf16.h are slow to compile.
__device__ __forceinline__ float half_bits_to_float(unsigned short bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

__device__ __forceinline__ unsigned short float_to_half_bits(float v) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(v));
  return bits;
}

#endif
