// The tile in shared memory between the two filters of a resampling: ROWS rows of each column.
//
// Compile-time: ROWS, and what the header lists.
#ifndef CUPYOPS_RESAMPLE_TILE_CUH
#define CUPYOPS_RESAMPLE_TILE_CUH

#include "resize/resample_axis.cuh"

struct alignas(16) Rows {
  Real v[ROWS];
};

// A column, or cell, is stored as packets that each take one access. A spare packet after every 8
// cells keeps the strided reads of a downscale in different banks. In fixed point the values are
// bytes, and one packet of two words holds them all.
struct Tile {
  static constexpr int WORDS = FIXED_POINT ? ROWS / 4 : 16 / sizeof(Real);
  static constexpr int PACKETS = FIXED_POINT ? 1 : ROWS / WORDS;

  struct alignas(WORDS * sizeof(Real)) Packet {
    Real words[WORDS];
  };

  Packet packets[1];  // as many as the launch has memory for

  __device__ __forceinline__ Packet& at(unsigned cell, int packet) {
    return packets[cell + cell / 8 * (8 * PACKETS - 7) + 8 * packet];
  }

  __device__ __forceinline__ void write(int cell, const Rows& rows) {
    Packet parts[PACKETS] = {};
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      if constexpr (FIXED_POINT) {
        parts[0].words[r / 4] += unsigned(rows.v[r]) << r % 4 * 8;
      } else {
        parts[r / WORDS].words[r % WORDS] = rows.v[r];
      }
    }
#pragma unroll
    for (int k = 0; k < PACKETS; ++k) {
      at(cell, k) = parts[k];
    }
  }

  __device__ __forceinline__ Rows read(int cell) {
    Packet parts[PACKETS];
#pragma unroll
    for (int k = 0; k < PACKETS; ++k) {
      parts[k] = at(cell, k);
    }
    Rows rows;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      if constexpr (FIXED_POINT) {
        rows.v[r] = __byte_perm(parts[0].words[r / 4], 0, 0x4440 + r % 4);
      } else {
        rows.v[r] = parts[r / WORDS].words[r % WORDS];
      }
    }
    return rows;
  }
};

#endif
