// Plans crop_resize.cu on the GPU, since the host may not know the boxes.
//
// A block owns one image. It finds the image's crop and window, writes the weights of both axes,
// and cuts the output into tiles. The host has set aside memory and blocks for each image, in
// proportion to its size. Bound by latency.
//
// The weights are stored once for both directions: that of old sample j in window i lies at
// i * depth + j, where no window is longer than the depth.
//
// Compile-time: MAX_SIDE, TILE_INPUTS (the input pixels above which a tile is halved), and what the
// header lists.
#include "crop_resize/crop_job.cuh"

// An array with a row of integers for each image, or no array if `bytes` is 0.
struct Integers {
  int64 offset, per_image, per_item;  // in bytes
  int32 bytes;
  int32 kind;  // NumPy's letter: 'f' for the host's numbers, 'i' if signed

  __device__ __forceinline__ int64 read(const char* array, int image, int item) const {
    const char* at = array + offset + image * per_image + item * per_item;
    if (kind == 'f') return int64(*(const float64*)at);
    if (bytes == 8) return *(const int64*)at;
    if (bytes == 4) return kind == 'i' ? int64(*(const int32*)at) : *(const uint32*)at;
    if (bytes == 2) return kind == 'i' ? *(const int16*)at : *(const uint16*)at;
    return kind == 'i' ? *(const signed char*)at : *(const uint8*)at;
  }
};

struct Strides {
  int64 image, channel, row, column;  // in bytes
};

// What the images before some image add up to.
struct Before {
  int64 images, pixels, lengths;
};

// The blocks that they get.
struct Allowance {
  int64 for_each_image, pixels_for_one, lengths_for_one;

  __device__ __forceinline__ int of(const Before& b) const {
    return b.images * for_each_image + b.pixels / pixels_for_one + b.lengths / lengths_for_one;
  }
};

struct Plan {
  Integers boxes, resized, flips;
  Strides images, result;  // Of a list's images only `column` is set, to the bytes of an element.
  Allowance blocks;
  int64 tiles, tables;                      // where they begin in the memory, after the jobs
  int64 bytes_for_image, bytes_for_length;  // of the tables
  int64 list;                               // where its rows begin among the numbers, or -1
  float64 radius;                           // of the filter
  int32 axes, channel_axis, row_axis;       // of a list's images; -1 if there are no channels
  int32 channels, height, width;            // of a batch's images
  int32 size[2];
  int32 new_size[2];  // unless `resized` is an array
  int32 by_shorter_side;
  int32 flip;            // unless `flips` is an array
  int32 vertical_first;  // or -1 to choose for each image
};

// One of the images or, transposed, its gradient.
struct Image {
  View view;
  int height, width;
  Before before, after;
};

__device__ __forceinline__ Image of_batch(const Plan& p, char* images, int index) {
  const Strides& s = p.images;
  const int64 pixels = int64(p.height) * p.width, lengths = p.height + p.width;
  return {{images + index * s.image, s.channel, s.row, s.column},
          p.height,
          p.width,
          {index, index * pixels, index * lengths},
          {index + 1, (index + 1) * pixels, (index + 1) * lengths}};
}

// `row` is laid out by runtime/lists.py. A list's gradients lie end to end, each in C order.
__device__ __forceinline__ Image of_list(const Plan& p, char* images, int index,
                                         const float64* row) {
  const float64 *sides = row + 3 + p.row_axis, *steps = sides + p.axes;
  const int64 elements = row[1], height = sides[0], width = sides[1], item = p.images.column;
  View view = {images + int64(row[0]), 0, int64(steps[0]), int64(steps[1])};
  if (p.channel_axis >= 0) view.channel = row[3 + p.axes + p.channel_axis];
  if (TRANSPOSED) {
    const int64 column = p.channel_axis > 0 ? p.channels * item : item;
    const int64 channel = p.channel_axis > 0 ? item : height * width * item;
    view = {images + elements * item, channel, width * column, column};
  }
  const Before before = {index, elements / p.channels, int64(row[2])};
  const int64 lengths = height + width + (p.channel_axis >= 0 ? p.channels : 0);
  const Before after = {index + 1, before.pixels + height * width, before.lengths + lengths};
  return {view, int(height), int(width), before, after};
}

__device__ __forceinline__ int64 clamped(int64 v, int64 low, int64 high) {
  return min(max(v, low), high);
}

// The part of a box that lies in the image, and at least one pixel.
__device__ __forceinline__ Range clipped(int64 start, int64 length, int side) {
  constexpr int64 FAR = int64(1) << 61;
  const int first = clamped(start, 0, side - 1);
  const int64 end = clamped(start, -FAR, FAR) + clamped(length, -FAR, FAR);
  return {first, int(clamped(end, first + 1, side))};
}

// One axis of one image, through the crop, the resize and the central window.
struct Path {
  Axis axis;
  int side;    // of the image
  int start;   // of the crop
  int size;    // of the result
  int shift;   // from an index in the result to one in the resized crop
  Range live;  // the new samples that the result holds
  int depth;

  __device__ __forceinline__ Path(float64 radius, int side, Range crop, int resized, int size)
      : side(side), start(crop.first), size(size) {
    const int length = crop.end - crop.first, spare = resized - size;
    const double step = double(length) / resized, stretch = ANTIALIAS ? fmax(step, 1.0) : 1;
    // An axis that keeps its length is copied, which Lanczos' weights would do only nearly.
    const double support = ANTIALIAS && length == resized ? 0.5 : radius * stretch;
    axis = {step, 1 / step, support, 1 / stretch, length, resized};
    shift = spare / 2 + (spare % 4 == 3);  // halves go to the even side
    live = {max(shift, 0), min(shift + size, resized)};
    depth = int(2 * support) + 2;
  }

  __device__ __forceinline__ int outputs() const { return TRANSPOSED ? side : size; }

  __device__ __forceinline__ int64 weights() const {
    return int64(live.end - live.first) * depth + axis.length;
  }

  // The inputs for each output, about.
  __device__ __forceinline__ float spread() const {
    return MOVES ? 1 : TRANSPOSED ? axis.pace : axis.step;
  }

  __device__ __forceinline__ Range inputs(int output) const {
    if constexpr (TRANSPOSED) {
      const int j = output - start, edge = j < 0 ? 0 : axis.resized;
      const Range held = j < 0 || j >= axis.length ? Range{edge, edge} : axis.inputs(j);
      const auto in_result = [&](int i) { return min(max(i, live.first), live.end) - shift; };
      return {in_result(held.first), in_result(held.end)};
    }
    const int i = output + shift;
    const Window w = axis.window(min(max(i, live.first), live.end - 1));
    return {i < live.end ? w.first : w.end, i < live.first ? w.first : w.end};
  }

  // Writes the tables with all the block's threads.
  __device__ __forceinline__ Filter write(Range* ranges, Real* weights) const {
#pragma unroll 1
    for (int output = threadIdx.x; output < outputs(); output += blockDim.x) {
      ranges[output] = inputs(output);
    }
#pragma unroll 1
    for (int i = live.first + threadIdx.x; i < live.end && !MOVES; i += blockDim.x) {
      const Window w = axis.window(i);
      double total = 0;
      for (int j = w.first; j < w.end && NORMALISES; ++j) {
        total += axis.weight(w, j);  // one after another, as Pillow adds them
      }
      Real* mine = weights + int64(i - live.first) * depth;
      for (int j = w.first; j < w.end; ++j) {
        mine[j] = stored_weight(axis.weight(w, j) / (total == 0 ? 1 : total));
      }
    }
    const Real* origin = weights + int64(shift - live.first) * depth;
    if (TRANSPOSED) return {ranges, origin - start, 1, depth, outputs(), 0};
    return {ranges, origin, depth, 1, outputs(), 0};
  }
};

__device__ __forceinline__ bool goes_down_first(const Plan& p, const Path& rows,
                                                const Path& columns) {
  if (MOVES) return true;
  // In floating point the order is free, and this one's loads and stores coalesce best.
  if (!FIXED_POINT) return 8 * rows.spread() >= columns.spread();
  if (p.vertical_first >= 0) return p.vertical_first;
  const int across = columns.axis.length - columns.axis.resized;
  return rows.axis.length - rows.axis.resized > max(0, 2 * across);  // Pillow 13's choice
}

__device__ __forceinline__ int tiles_along(const Filter& filter) {
  return ((filter.outputs - 1) >> filter.shift) + 1;
}

// The least shift whose tile holds all of a filter's outputs.
__device__ __forceinline__ int whole_shift(const Filter& filter) {
  return 32 - __clz(filter.outputs - 1);
}

// Halves the tiles of an image that shrinks much, while it has blocks for them. The first filter's
// outputs are cut first, since neighbouring tiles repeat no work along that axis.
__device__ __forceinline__ void halve_tiles(Job& job, float first_spread, float second_spread,
                                            int blocks) {
  while (true) {
    const float along_first = first_spread * (1 << job.first.shift);
    const float along_second = second_spread * (1 << job.second.shift);
    const bool cuts_first = job.first.shift > 0 && along_first >= 64;
    if (along_first * along_second <= TILE_INPUTS || !(cuts_first || job.second.shift > 3)) return;
    Job halved = job;
    halved.first.shift -= cuts_first;
    halved.second.shift -= !cuts_first;
    if (int64(tiles_along(halved.first)) * tiles_along(halved.second) > blocks) return;
    job = halved;
  }
}

// `images` are the gradients if it is transposed, and `result` is then the upstream gradient.
extern "C" __global__ void __launch_bounds__(256)
    crop_plan(const __grid_constant__ Plan p, char* images, char* result, const char* boxes,
              const char* resized, const char* flips, const float64* numbers, char* memory) {
  const int index = blockIdx.x;
  const Image image =
      p.list < 0 ? of_batch(p, images, index)
                 : of_list(p, images, index, numbers + p.list + int64(index) * (3 + 2 * p.axes));

  Range down = {0, image.height}, across = {0, image.width};
  if (p.boxes.bytes) {
    down = clipped(p.boxes.read(boxes, index, 0), p.boxes.read(boxes, index, 2), image.height);
    across = clipped(p.boxes.read(boxes, index, 1), p.boxes.read(boxes, index, 3), image.width);
  }
  const auto new_length = [&](int axis, Range crop) {
    const int64 given = p.resized.bytes ? p.resized.read(resized, index, axis) : p.new_size[axis];
    const int64 length = clamped(given, 1, MAX_SIDE);
    if (!p.by_shorter_side) return int(length);
    const int shorter = min(down.end - down.first, across.end - across.first);
    return int(min(length * (crop.end - crop.first) / shorter, int64(MAX_SIDE)));
  };
  const Path rows(p.radius, image.height, down, new_length(0, down), p.size[0]);
  const Path columns(p.radius, image.width, across, new_length(1, across), p.size[1]);

  Range* ranges = (Range*)(memory + p.tables + index * p.bytes_for_image +
                           image.before.lengths * p.bytes_for_length);
  Real* weights = (Real*)(ranges + rows.outputs() + columns.outputs());
  Filter vertical = rows.write(ranges, weights);
  Filter horizontal = columns.write(ranges + rows.outputs(), weights + rows.weights());

  View whole = image.view;
  if (!TRANSPOSED) whole.corner += down.first * whole.row + across.first * whole.column;
  View window = {result + index * p.result.image, p.result.channel, p.result.row, p.result.column};
  if (p.flips.bytes ? p.flips.read(flips, index, 0) : p.flip) {
    window.corner += (p.size[1] - 1) * window.column;
    window.column = -window.column;
  }

  // A warp should lie along a row in both passes, so tiles that go down first are the wider ones.
  const bool vertical_first = goes_down_first(p, rows, columns);
  horizontal.shift = min(vertical_first ? 7 : 5, whole_shift(horizontal));
  vertical.shift =
      min(min(THREADS_SHIFT + SHARE_SHIFT - horizontal.shift, 7), whole_shift(vertical));
  Job job = {TRANSPOSED ? window : whole, TRANSPOSED ? whole : window,
             vertical_first ? vertical : horizontal, vertical_first ? horizontal : vertical,
             vertical_first};
  const int first_block = p.blocks.of(image.before),
            blocks = p.blocks.of(image.after) - first_block;
  halve_tiles(job, vertical_first ? rows.spread() : columns.spread(),
              vertical_first ? columns.spread() : rows.spread(), blocks);
  if (threadIdx.x == 0) ((Job*)memory)[index] = job;

  const int along_first = tiles_along(job.first), used = along_first * tiles_along(job.second);
  for (int i = threadIdx.x; i < blocks; i += blockDim.x) {
    ((Tile*)(memory + p.tiles))[first_block + i] = {
        i < used ? index : -1, i % along_first << job.first.shift,
        i < used ? i / along_first << job.second.shift : 0};
  }
}
