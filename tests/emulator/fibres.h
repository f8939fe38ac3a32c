// What a kernel needs of fibres.cpp, which runs its threads.

struct Index {
  unsigned x;
};

extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

extern unsigned char* shared;
extern const char* error;

// Calls `thread(arguments)` for each thread of a grid, and returns what went wrong or null.
const char* run_grid(void (*thread)(void**), void** arguments, int blocks, int threads,
                     __SIZE_TYPE__ shared_bytes, bool backwards);

// Waits for the block, and returns whether any thread voted.
int barrier(int line, int vote);

// Waits for the warp. A lane that it does not have gives the thread its own value.
double from_lane(double v, int lane);

}  // namespace emulator
