// Copies numbers from its own arguments to memory. Unlike a copy from the host, a CUDA graph that
// captures this launch keeps the numbers itself.
//
// There is one block. Bound by the launch.
//
// Compile-time: PACKET (the most numbers).
#include "common/pixel.cuh"

struct Packet {
  float64 numbers[1 + PACKET];  // the first says how many follow
};

extern "C" __global__ void upload(const __grid_constant__ Packet p, float64* target) {
  for (int i = threadIdx.x; i < int(p.numbers[0]); i += blockDim.x) {
    target[i] = p.numbers[1 + i];
  }
}
