// How blocks cover a batch of planes. The planes of a volume are its slices.
//
// The planes of a group (those that share one result) lie side by side, with their padding between
// them, as one very wide image, which is cut into overlapping strips of COLUMNS columns. So no
// block is left half empty by the width of a plane, however small. Where channels are adjacent in
// memory, LANES of them share each column, so that loads coalesce. Such a bundle of planes is a
// slab.
//
// The strips are then laid end to end, and each of the group's blocks takes an equal share of their
// rows, so that all finish together. The part of a share that lies in one strip is a band.
//
// Compile-time: VOLUME, REFLECT, LANES, COLUMNS.
#ifndef CUPYOPS_STRIP_CUH
#define CUPYOPS_STRIP_CUH

#include "ssim/ssim_columns.cuh"

constexpr int STRIP_STEP = COLUMNS - 2 * REACH_X;

struct Tiling {
  int64 channels;  // times slices
  int64 slabs_per_image;
  int64 slabs_per_group;
  int64 strips;            // in a group
  int64 share;             // in rows
  int64 strips_per_share;  // times 2^16, rounded down
  int32 blocks_per_group;
  int32 strip_length;  // its output rows, and a gap that stands for the cost of starting a band
  int32 slices;
  int32 height;
  int32 width;
  int32 pitch;               // from one slab to the next, in columns of the wide image
  int32 lead;                // the columns of padding before each slab
  int32 start;               // the first strip's first column in the wide image
  int32 border_y, border_x;  // the rows and columns at each edge of a plane that have no output
};

// Calls visit(strip, band) for each band of this block's share.
template <typename Visit>
__device__ __forceinline__ void for_each_band(const Tiling& t, Visit visit) {
  const int block = blockIdx.x % t.blocks_per_group;
  const int64 begin = block * t.share;
  // This may start one strip early. An exact 64-bit division would cost the whole march its
  // uniform registers, because the compiler no longer sees that all threads get the same answer.
  for (int64 strip = block * t.strips_per_share >> 16; strip < t.strips; ++strip) {
    const int64 from = begin - strip * t.strip_length;
    if (from + t.share <= 0) break;
    const int first = int(max(from, int64(0)));
    const int end = int(min(from + t.share, int64(t.height - 2 * t.border_y)));
    if (first < end) visit(strip, Band{t.border_y + first, t.border_y + end});
  }
}

// Where a thread's column lies.
struct Place {
  int64 image;
  int64 channel;
  int slice;
  int column;   // in its plane; outside [0, width) in the padding
  int source;   // the column that it reads, always inside the plane
  int leader;   // the first thread of this block in the same plane
  bool exists;  // false past the last slab or channel
  bool owned;   // this thread, and no other, answers for an output column

  __device__ __forceinline__ Place(const Tiling& t, int64 strip) {
    const int group = blockIdx.x / t.blocks_per_group;
    const int local = threadIdx.x / LANES;
    const int64 wide = t.start + strip * STRIP_STEP + local;
    const int64 slab_in_group = min(max(wide, int64(0)) / t.pitch, t.slabs_per_group - 1);
    const int offset = int(wide - slab_in_group * t.pitch);
    const int64 slab = group * t.slabs_per_group + slab_in_group;
    image = slab / t.slabs_per_image;
    channel = slab % t.slabs_per_image * LANES + threadIdx.x % LANES;
    exists = within(offset, t.pitch) && channel < t.channels;
    channel = min(channel, t.channels - 1);
    slice = VOLUME ? channel % t.slices : 0;
    if (VOLUME) channel /= t.slices;

    column = offset - t.lead;
    source = REFLECT ? mirror(column, t.width) : min(max(column, 0), t.width - 1);
    leader = threadIdx.x - min(local, max(offset, 0)) * LANES;
    owned = exists && within(local, COLUMNS, REACH_X) && within(column, t.width, t.border_x);
  }

  // The thread's column of an array that lacks so many rows and columns at each edge of a plane.
  template <typename T>
  __device__ __forceinline__ Column<T> of(T* array, const Strides& s, int rows = 0,
                                          int columns = 0) const {
    return {array + s.at(image, channel, slice, -rows, source - columns), s.row};
  }
};

#endif
