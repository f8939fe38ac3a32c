// Walks a box window over a tile of pixels in shared memory, for filters that do not separate.
//
// A thread owns a run of RUN outputs along x, so that each pixel it reads serves RUN taps. A warp
// owns a patch that is PATCH_X outputs wide, with its lanes going down the rows first: with an odd
// pitch, that is free of bank conflicts. A block stacks WARPS_Z by WARPS_Y by WARPS_X such patches.
//
// The window's planes and rows are taken in stages of STAGE_Z by STAGE_Y offsets, and shared memory
// holds what one stage needs. So a window of any size fits, and a small one is a single stage.
//
// Compile-time: Real (the working type), Index (within an image), FIRST_Z and LAST_Z (the offsets
// of the planes to walk), RADIUS_Y, RADIUS_X, RUN, PATCH_X, WARPS_Z, WARPS_Y, WARPS_X, STAGE_Z,
// STAGE_Y, WORDS (the numbers in a pixel), PIXEL_ALIGNMENT, LONG_SUMS (whether each row is summed
// apart, which keeps the rounding of thousands of taps small), UNROLL_ROWS (whether a plane's rows,
// which must be in one stage, are unrolled).
#ifndef CUPYOPS_WINDOW_CUH
#define CUPYOPS_WINDOW_CUH

#include "common/pixel.cuh"

constexpr int THREADS = WARPS_Z * WARPS_Y * WARPS_X * WARP;
constexpr int PATCH_Y = RUN * WARP / PATCH_X;
constexpr int PLANES = WARPS_Z + STAGE_Z - 1;
constexpr int ROWS = WARPS_Y * PATCH_Y + STAGE_Y - 1;
constexpr int COLUMNS = WARPS_X * PATCH_X + 2 * RADIUS_X;
constexpr int PITCH = COLUMNS | 1;

struct alignas(PIXEL_ALIGNMENT) Pixel {
  Real words[WORDS];
};

using Tile = Pixel[PLANES][ROWS][PITCH];

struct Point {
  int z, y, x;
};

struct Strides {
  int64 n;
  Index c, z, y, x;
};

struct Grid {
  Point size;
  Point tiles;
};

// One image of a batch.
template <typename T>
struct Image {
  T* origin;
  Strides strides;

  __device__ Image(T* batch, const Strides& strides, int64 n)
      : origin(settled(batch + n * strides.n)), strides(strides) {}

  __device__ T& operator()(Index channel, Point at) const {
    return origin[channel * strides.c + at.y * strides.y + at.x * strides.x + at.z * strides.z];
  }
};

// Where a thread works.
struct Place {
  int64 image;
  Point size;       // of the image
  Point corner;     // of the block's outputs, in the image
  Point patch;      // of the warp's outputs, in the block's
  int row, column;  // of the thread's run, in the warp's patch

  __device__ explicit Place(const Grid& grid) : size(grid.size) {
    unsigned block = blockIdx.x;
    corner.x = block % grid.tiles.x * (WARPS_X * PATCH_X);
    block /= grid.tiles.x;
    corner.y = block % grid.tiles.y * (WARPS_Y * PATCH_Y);
    block /= grid.tiles.y;
    corner.z = block % grid.tiles.z * WARPS_Z;
    image = block / grid.tiles.z;
    const unsigned warp = threadIdx.x / WARP;
    patch.x = warp % WARPS_X * PATCH_X;
    patch.y = warp / WARPS_X % WARPS_Y * PATCH_Y;
    patch.z = warp / (WARPS_X * WARPS_Y);
    row = threadIdx.x % PATCH_Y;
    column = threadIdx.x % WARP / PATCH_Y * RUN;
  }

  __device__ Point patch_in_image() const {
    return {corner.z + patch.z, corner.y + patch.y, corner.x + patch.x};
  }

  // The thread's output r in the image, or the nearest pixel if it lies outside.
  __device__ Point output(int r) const {
    const Point first = patch_in_image();
    return {min(first.z, size.z - 1), min(first.y + row, size.y - 1),
            min(first.x + column + r, size.x - 1)};
  }

  // The first pixel of the thread's run, moved by an offset within the stage.
  __device__ Pixel* run(int planes, int rows) const {
    Tile& tile = shared_memory<Tile>();
    return &tile[patch.z + planes][patch.y + row + rows][patch.x + column + RADIUS_X];
  }
};

__device__ __forceinline__ int clamped(int index, int size) {
  return min(max(index, 0), size - 1);
}

// Reads a word at a time. A wide load would put each word in the same bank of registers as the
// words that it is later combined with, and the kernels are short of reads from those banks.
__device__ __forceinline__ Pixel read_apart(const volatile Pixel& source) {
  Pixel pixel;
#pragma unroll
  for (int k = 0; k < WORDS; ++k) {
    pixel.words[k] = source.words[k];
  }
  return pixel;
}

// Fills the tile for the stage that starts at the offsets (dz, dy). `load(at, inside)` makes a
// pixel. Its point is always in the image, so that loads need no branch and overlap.
template <typename Load>
__device__ __forceinline__ void load_stage(const Place& place, int dz, int dy, const Load& load) {
  constexpr int AT_ONCE = WORDS > 16 ? 1 : WORDS > 4 ? 2 : 7;
  constexpr int PLANES_AT_ONCE = PLANES < AT_ONCE ? PLANES : AT_ONCE;
  Tile& tile = shared_memory<Tile>();
#pragma unroll(AT_ONCE / PLANES_AT_ONCE)
  for (unsigned first = 0; first < ROWS * COLUMNS; first += THREADS) {
    const unsigned i = first + threadIdx.x;
    const bool wanted = i < ROWS * COLUMNS;
    if (PLANES > 1 && !wanted) break;
    const int row = i / COLUMNS, column = i % COLUMNS;
    const int y = place.corner.y + dy + row, x = place.corner.x - RADIUS_X + column;
#pragma unroll(PLANES_AT_ONCE)
    for (int plane = 0; plane < PLANES; ++plane) {
      const int z = place.corner.z + dz + plane;
      const Point at = {clamped(z, place.size.z), clamped(y, place.size.y),
                        clamped(x, place.size.x)};
      const Pixel pixel = load(at, at.z == z && at.y == y && at.x == x);
      if (wanted) tile[plane][row][column] = pixel;
    }
  }
}

// Calls `add_row(run, dz, dy, sums)` for each row of the window that meets the image. `run[r + dx]`
// is the pixel at the offset (dz, dy, dx) from output r. Before the first call, `own` holds the
// outputs' own pixels. Every thread must call it.
template <int SUMS, typename Load, typename AddRow>
__device__ __forceinline__ void walk_window(const Place& place, Pixel (&own)[RUN],
                                            Real (&sums)[RUN][SUMS], const Load& load,
                                            const AddRow& add_row) {
  constexpr int TOP_Z = LAST_Z < 0 ? 0 : LAST_Z;  // the outputs' own plane is always loaded
  constexpr int STAGES_Y = (2 * RADIUS_Y + STAGE_Y) / STAGE_Y;
  constexpr int STAGES = (TOP_Z - FIRST_Z + STAGE_Z) / STAGE_Z * STAGES_Y;
  constexpr int CENTRAL_STAGE = -FIRST_Z / STAGE_Z * STAGES_Y + RADIUS_Y / STAGE_Y;
  const Point patch = place.patch_in_image();
  const bool working = patch.z < place.size.z && patch.y < place.size.y && patch.x < place.size.x;

  const auto add_stage = [&](int first_z, int first_y) {
    const int end_z = min(min(first_z + STAGE_Z, LAST_Z + 1), place.size.z - patch.z);
    const int begin_y = UNROLL_ROWS ? -RADIUS_Y : max(first_y, 1 - PATCH_Y - patch.y);
    const int end_y = UNROLL_ROWS
                          ? RADIUS_Y + 1
                          : min(min(first_y + STAGE_Y, RADIUS_Y + 1), place.size.y - patch.y);
#pragma unroll 1
    for (int dz = max(first_z, -patch.z); dz < end_z; ++dz) {
#pragma unroll(UNROLL_ROWS ? STAGE_Y : 1)
      for (int dy = begin_y; dy < end_y; ++dy) {
        Real row_sums[RUN][SUMS];
#pragma unroll
        for (int i = 0; i < RUN * SUMS; ++i) {
          // Adding to minus zero changes nothing, so the compiler leaves that addition out.
          row_sums[i / SUMS][i % SUMS] = LONG_SUMS ? Real(-0.0) : sums[i / SUMS][i % SUMS];
        }
        add_row(place.run(dz - first_z, dy - first_y), dz, dy, row_sums);
#pragma unroll
        for (int i = 0; i < RUN * SUMS; ++i) {
          Real& sum = sums[i / SUMS][i % SUMS];
          sum = LONG_SUMS ? sum + row_sums[i / SUMS][i % SUMS] : row_sums[i / SUMS][i % SUMS];
        }
      }
    }
  };

#pragma unroll 1
  for (int i = 0; i < STAGES; ++i) {
    const int stage = (CENTRAL_STAGE + i) % STAGES;
    const int first_z = stage / STAGES_Y * STAGE_Z + FIRST_Z;
    const int first_y = stage % STAGES_Y * STAGE_Y - RADIUS_Y;
    load_stage(place, first_z, first_y, load);
    __syncthreads();
    if (i == 0) {
#pragma unroll
      for (int r = 0; r < RUN; ++r) {
        own[r] = read_apart(place.run(-FIRST_Z % STAGE_Z, RADIUS_Y % STAGE_Y)[r]);
      }
    }
    if (working) add_stage(first_z, first_y);
    __syncthreads();
  }
}

// Calls `store(at, k, value(r, k))` for each output r in the image and each k below COUNT. The
// values pass through the tile, so that a warp stores along a row. Every thread must call it.
template <int COUNT, typename Value, typename Store>
__device__ __forceinline__ void store_runs(const Place& place, const Value& value,
                                           const Store& store) {
  static_assert(COUNT <= WORDS);
#pragma unroll
  for (int i = 0; i < RUN * COUNT; ++i) {
    place.run(0, 0)[i / COUNT].words[i % COUNT] = value(i / COUNT, i % COUNT);
  }
  __syncthreads();
  const int column = threadIdx.x % PATCH_X;
  const Point patch = place.patch_in_image();
  const Tile& tile = shared_memory<Tile>();
#pragma unroll
  for (int first = 0; first < PATCH_Y; first += WARP / PATCH_X) {
    const int row = first + threadIdx.x % WARP / PATCH_X;
    const Point at = {patch.z, patch.y + row, patch.x + column};
    const Pixel& pixel =
        tile[place.patch.z][place.patch.y + row][place.patch.x + column + RADIUS_X];
    if (at.z < place.size.z && at.y < place.size.y && at.x < place.size.x) {
#pragma unroll
      for (int k = 0; k < COUNT; ++k) {
        store(at, k, pixel.words[k]);
      }
    }
  }
  __syncthreads();
}

#endif
