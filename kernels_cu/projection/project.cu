// Joseph's line integrals. A ray takes a linear sample in each plane of voxels across its main
// axis, and their sum is multiplied by its length from one plane to the next.
//
// A thread marches along its rays (pixels.cuh). The weights serve all its items, so a batch is
// bound by loads from the L1 cache, and a volume by instruction issue.
#include "projection/pixels.cuh"

// A ray's way along the k-th of the axes other than its main one.
struct Track {
  Real slope, middle;  // of its index, from the central plane
  Real last_pair;      // the index of the axis's last sample but one
  Real has_pairs;      // 0 if the axis has a single sample, and otherwise 1
  Index stride;

  // Narrows `inside` to the planes in which the ray comes within a voxel of the axis's samples.
  static __device__ __forceinline__ Track of(const Ray& ray, int main, int k, const Scan& scan,
                                             const Volumes& volumes, Bounds& inside) {
    const int length = across(scan.shape, main, k);
    const Real slope = ray.slope(main, k), middle = ray.middle(main, k) + centre_of(length);
    inside.require(slope, middle + 1);
    inside.require(-slope, length - middle);
    const Index stride = length > 1 ? across(volumes.strides, main, k) : 0;
    return {slope, middle, Real(max(length - 2, 0)), Real(length > 1), stride};
  }

  // Returns the offset of two neighbouring samples, and gives their weights. Both lie in the
  // volume, so beyond its edge a weight is negative.
  __device__ __forceinline__ Index taps(Real plane, Real (&weights)[2]) const {
    const Real position = fma(plane, slope, middle);
    const int first = int(floor(fmin(fmax(position, Real(0)), last_pair)));
    const Real distance = position - first;
    weights[0] = hat(distance);
    weights[1] = has_pairs - magnitude(distance - 1);
    return first * stride;
  }
};

// The least of a warp's numbers. Every lane must call it.
__device__ __forceinline__ int least_in_warp(int v) {
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    v = min(v, int(__shfl_xor_sync(0xffffffff, v, distance)));
  }
  return v;
}

extern "C" __global__ void __launch_bounds__(THREADS, RUN == 1  ? 4
                                                      : UPRIGHT ? 3
                                                                : 2)
    project(const ToSinogram p, const View* __restrict__ views, const In* __restrict__ volume,
            const In* __restrict__ swapped, Out* __restrict__ sinogram) {
  const Scan& scan = p.scan;
  const Pixel pixel(scan);
  const int main = pixel.ray(scan, views).main_axis();
  const Volumes volumes(p, pixel.item, main, volume, swapped);
  const int planes = along(scan.shape, main);
  const Index plane_stride = along(volumes.strides, main);

  // The rows share their track along the last other axis. In 3D, each has one more.
  Bounds all_inside;
  const Track inner = Track::of(pixel.ray(scan, views), main, AXES - 2, scan, volumes, all_inside);
  Track outers[ROWS];
  Range any = {1 << 30, -1};
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    Bounds inside = all_inside;
    if (AXES == 3) outers[r] = Track::of(pixel.ray(scan, views, r), main, 0, scan, volumes, inside);
    const Range own = inside.on_axis(planes);
    if (pixel.exists && own.first <= own.last) {
      any = {min(any.first, own.first), max(any.last, own.last)};
    }
  }

  // The lanes keep to one plane at a time, or their loads would not coalesce. A single ray has too
  // few loads in a plane to hide their wait, so it takes several planes at once, with no branch.
  const int first = least_in_warp(any.first), last = -least_in_warp(-any.last);
  Real sums[RUN] = {};
#pragma unroll(RUN == 1 ? 4 : 1)
  for (int plane = first; plane <= last; ++plane) {
    const Real place = plane - centre_of(planes);
    Real inner_weights[2];
    // Another lane's main axis may have more planes.
    const Index start = min(plane, planes - 1) * plane_stride + inner.taps(place, inner_weights);
    const bool is_inside = plane < planes && fmax(inner_weights[0], inner_weights[1]) > 0;
    if (RUN > 1 && !is_inside) continue;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      Real weights[2] = {1};
      // Or each tap would multiply its indices again.
      const Index offset = unknown(AXES == 3 ? start + outers[r].taps(place, weights) : start);
#pragma unroll
      for (int tap = 0; tap < AXES - 1; ++tap) {
        const Index at = tap ? offset + outers[r].stride : offset;
        Real lines[ITEMS] = {};
        volumes.add(saturated(inner_weights[0]), at, lines);
        volumes.add(saturated(inner_weights[1]), at + inner.stride, lines);
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) {
          if (is_inside && weights[tap] > 0) sums[r + i] = fma(weights[tap], lines[i], sums[r + i]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    sums[i] *= pixel.ray(scan, views, UPRIGHT ? i : 0).step(main, scan.voxel);
  }
  pixel.store(scan, sinogram, sums);
}
