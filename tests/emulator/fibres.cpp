// Runs a grid on the CPU: a fibre for each thread, and one block at a time. All kernels share this
// library, and only one may run at once.
//
// A warp runs ahead as far as it can, to the next block barrier, before the next warp starts. So a
// missing barrier shows as a wrong number in one of the two orders in which warps are taken.
#include "fibres.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int LANES_IN_WARP = 32;
constexpr int MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = 64 * 1024 + 320;  // at a power of two, they would share cache lines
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

unsigned char* shared;
const char* error;

static Fibre fibres[MOST_THREADS];
alignas(64) static char stacks[MOST_THREADS][STACK_BYTES];
static int ready;  // the first so many fibres wait at the top of `serve`
static Place scheduler;
static void (*run_thread)(void**);
static void** arguments;
static int votes;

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

int barrier(int line, int vote) {
  fibres[threadIdx.x].line = line;
  fibres[threadIdx.x].vote = vote;
  pause(AT_BARRIER);
  return votes;
}

double from_lane(double v, int lane) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.offered = v;
  fibre.source = lane < 0 || lane >= 32 ? threadIdx.x : threadIdx.x / 32 * 32 + lane;
  pause(AT_SHUFFLE);
  return fibre.received;
}

static void serve() {
  while (true) {  // once for each block
    pause(DONE);
    run_thread(arguments);
  }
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

const char* run_grid(void (*thread)(void**), void** values, int blocks, int threads,
                     size_t shared_bytes, bool backwards) {
  if (blocks < 1 || threads % LANES_IN_WARP || threads > MOST_THREADS) return "a bad grid";
  struct sigaction handler = {}, previous;
  handler.sa_handler = on_fault;
  handler.sa_flags = SA_NODEFER;  // it never returns, so it must not block the next fault
  sigaction(SIGSEGV, &handler, &previous);
  shared = static_cast<unsigned char*>(malloc(shared_bytes + GUARD_BYTES));
  run_thread = thread;
  arguments = values;
  error = nullptr;
  gridDim.x = blocks;
  blockDim.x = threads;
  for (; ready < threads; ++ready) {
    threadIdx.x = ready;
    start_fibre(serve, stacks[ready]);
  }
  for (int i = 0; i < blocks && !error; ++i) {
    blockIdx.x = backwards ? blocks - 1 - i : i;
    memset(shared, POISON, shared_bytes + GUARD_BYTES);
    run_block(backwards);
    const unsigned char* guard = shared + shared_bytes;
    if (guard[0] != POISON || memcmp(guard, guard + 1, GUARD_BYTES - 1)) {
      error = "a write past the end of shared memory";
    }
  }
  free(shared);
  if (error) ready = 0;
  sigaction(SIGSEGV, &previous, nullptr);
  return error;
}

}  // namespace emulator
