// Just enough CUDA for g++ to run our kernels: a fibre for each thread, and one block at a time.
//
// A warp runs ahead as far as it can, to the next block barrier, before the next warp starts. So a
// missing barrier shows as a wrong number in one of the two orders in which warps are taken.
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)

namespace emulator {

constexpr int LANES_IN_WARP = 32;
constexpr int MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = 64 * 1024;
constexpr size_t GUARD_BYTES = 4096;
constexpr unsigned char POISON = 0xff;  // a NaN in every float type

enum State { RUNNING, AT_SHUFFLE, AT_BARRIER, DONE };

using Place = void* [5];  // what __builtin_setjmp saves

struct Fibre {
  Place place;
  State state;
  int line;
  int vote;
  double offered, received;
  int source;
};

struct Index {
  unsigned x;
};

static Fibre fibres[MOST_THREADS];
static Place scheduler;
static unsigned char* shared;
static void** arguments;
static const char* error;
static int votes;

}  // namespace emulator

static emulator::Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// GCC forbids its setjmp and longjmp in one function. With noipa, a caller of these three assumes
// that any memory may change.
[[gnu::noipa]] static void jump(Place to) {
  __builtin_longjmp(to, 1);
}

// Not swapcontext, whose system call for the signal mask costs more than the kernels do.
[[gnu::noipa]] static void switch_fibre(Place from, Place to) {
  if (!__builtin_setjmp(from)) jump(to);
}

// Runs `body` on a stack of its own, up to its first pause.
[[gnu::noipa]] static void start_fibre(void (*body)(), char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES;
  context.uc_link = nullptr;
  makecontext(&context, body, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static void pause(State state) {
  fibres[threadIdx.x].state = state;
  switch_fibre(fibres[threadIdx.x].place, scheduler);
}

static int barrier(int line, int vote) {
  fibres[threadIdx.x].line = line;
  fibres[threadIdx.x].vote = vote;
  pause(AT_BARRIER);
  return votes;
}

static void on_fault(int) {
  error = "an access outside every array";
  pause(DONE);
}

static void run_warp(int first, bool backwards) {
  for (bool shuffled = true; shuffled && !error;) {
    int waiting = 0;
    for (int i = 0; i < LANES_IN_WARP && !error; ++i) {
      threadIdx.x = first + (backwards ? LANES_IN_WARP - 1 - i : i);
      Fibre& fibre = fibres[threadIdx.x];
      if (fibre.state == RUNNING) switch_fibre(scheduler, fibre.place);
      waiting += fibre.state == AT_SHUFFLE;
    }
    shuffled = waiting > 0;
    if (shuffled && waiting < LANES_IN_WARP && !error) error = "a shuffle that some lanes miss";
    for (int i = first; shuffled && i < first + LANES_IN_WARP; ++i) {
      fibres[i].received = fibres[fibres[i].source].offered;
      fibres[i].state = RUNNING;
    }
  }
}

static void run_block(bool backwards) {
  const int threads = blockDim.x;
  for (int i = 0; i < threads; ++i)
    fibres[i].state = RUNNING;
  for (int line = -1; line && !error;) {
    for (int i = 0; i < threads; i += LANES_IN_WARP) {
      run_warp(backwards ? threads - LANES_IN_WARP - i : i, backwards);
    }
    line = votes = 0;
    for (int i = 0; i < threads && !error; ++i) {
      if (fibres[i].state != AT_BARRIER) continue;
      if (line && fibres[i].line != line) error = "threads at different barriers";
      line = fibres[i].line;
      votes |= fibres[i].vote;
      fibres[i].state = RUNNING;
    }
  }
}

// Runs a grid, and returns what went wrong or null. The arguments are a struct and then pointers.
template <auto KERNEL, typename Parameters, typename... Pointers>
const char* launch(void (*)(Parameters, Pointers...), int blocks, int threads, size_t shared_bytes,
                   size_t parameter_bytes, size_t pointers, void** values, bool backwards) {
  if (parameter_bytes != sizeof(Parameters)) return "a struct of the wrong size";
  if (pointers != sizeof...(Pointers)) return "the wrong number of arguments";
  if (blocks < 1 || threads % LANES_IN_WARP || threads > MOST_THREADS) return "a bad grid";
  const auto body = [] {
    while (true) {  // once for each block
      pause(DONE);
      void** next = arguments;
      struct Call {  // braces evaluate their arguments in order
        Call(const Parameters& p, Pointers... rest) { KERNEL(p, rest...); }
      } call{*static_cast<Parameters*>(*next++), static_cast<Pointers>(*next++)...};
    }
  };

  struct sigaction handler = {}, previous;
  handler.sa_handler = on_fault;
  handler.sa_flags = SA_NODEFER;  // it never returns, so it must not block the next fault
  sigaction(SIGSEGV, &handler, &previous);
  char* stacks = static_cast<char*>(malloc(threads * STACK_BYTES));
  shared = static_cast<unsigned char*>(malloc(shared_bytes + GUARD_BYTES));
  arguments = values;
  error = nullptr;
  gridDim.x = blocks;
  blockDim.x = threads;
  for (int i = 0; i < threads; ++i) {
    threadIdx.x = i;
    start_fibre(body, stacks + i * STACK_BYTES);
  }
  for (int i = 0; i < blocks && !error; ++i) {
    blockIdx.x = backwards ? blocks - 1 - i : i;
    memset(shared, POISON, shared_bytes + GUARD_BYTES);
    run_block(backwards);
    for (size_t k = 0; k < GUARD_BYTES; ++k) {
      if (shared[shared_bytes + k] != POISON) error = "a write past the end of shared memory";
    }
  }
  free(shared);
  free(stacks);
  sigaction(SIGSEGV, &previous, nullptr);
  return error;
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

// A lane that the warp does not have gives the thread its own value.
static double from_lane(double v, int lane) {
  emulator::Fibre& fibre = emulator::fibres[threadIdx.x];
  fibre.offered = v;
  fibre.source = lane < 0 || lane >= 32 ? threadIdx.x : threadIdx.x / 32 * 32 + lane;
  emulator::pause(emulator::AT_SHUFFLE);
  return fibre.received;
}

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
