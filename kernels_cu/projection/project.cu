// Joseph's line integrals. A ray takes a linear sample in each plane of voxels across its main
// axis, and their sum is multiplied by its length from one plane to the next.
//
// A thread marches along one ray (pixels.cuh). The weights serve all its items, so a batch is bound
// by loads from the L1 cache, and a volume by instruction issue.
#include "projection/pixels.cuh"

constexpr int OTHERS = AXES - 1;

// A ray's way along one of the axes other than its main one.
struct Track {
  Real slope, middle;  // of its index, from the central plane
  Real last_pair;      // the index of the axis's last sample but one
  Real has_pairs;      // 0 if the axis has a single sample, and otherwise 1
  Index stride;

  // Returns the offset of two neighbouring samples, and gives their weights. Both lie in the
  // volume, so at its edge one may have no weight.
  __device__ __forceinline__ Index taps(Real plane, Real (&weights)[2]) const {
    const Real position = fma(plane, slope, middle);
    const int first = int(floor(fmin(fmax(position, Real(0)), last_pair)));
    const Real distance = position - first;
    weights[0] = saturated(hat(distance));
    weights[1] = saturated(has_pairs - magnitude(distance - 1));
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

extern "C" __global__ void __launch_bounds__(THREADS, RUN == 1 ? 4 : 2)
    project(const ToSinogram p, const View* __restrict__ views, const In* __restrict__ volume,
            const In* __restrict__ swapped, Out* __restrict__ sinogram) {
  const Scan& scan = p.scan;
  const Pixel pixel(scan);
  const Ray ray = pixel.ray(scan, views);
  const int main = ray.main_axis();
  const Volumes volumes(p, pixel.item, main, volume, swapped);
  const int planes = along(scan.shape, main);
  const Index plane_stride = along(volumes.strides, main);

  Track tracks[OTHERS];
  Bounds inside;
#pragma unroll
  for (int k = 0; k < OTHERS; ++k) {
    const int length = across(scan.shape, main, k);
    const Real slope = ray.slope(main, k), middle = ray.middle(main, k) + centre_of(length);
    const Index stride = length > 1 ? across(volumes.strides, main, k) : 0;
    tracks[k] = {slope, middle, Real(max(length - 2, 0)), Real(length > 1), stride};
    inside.require(slope, middle + 1);
    inside.require(-slope, length - middle);
  }
  Range own = inside.on_axis(planes);
  if (!pixel.exists || own.first > own.last) own = {1 << 30, -1};

  // The lanes keep to one plane at a time, or their loads would not coalesce. A single item has too
  // few loads in a plane to hide their wait, so it takes several planes at once, with no branch.
  const int first = least_in_warp(own.first), last = -least_in_warp(-own.last);
  Real sums[RUN] = {};
#pragma unroll(RUN == 1 ? 4 : 1)
  for (int plane = first; plane <= last; ++plane) {
    const bool is_mine = own.first <= plane && plane <= own.last;
    if (RUN > 1 && !is_mine) continue;
    Real weights[OTHERS][2];
    Index offset = min(plane, planes - 1) * plane_stride;
#pragma unroll
    for (int k = 0; k < OTHERS; ++k) {
      offset += tracks[k].taps(plane - centre_of(planes), weights[k]);
    }
    offset = unknown(offset);  // or each tap would multiply its indices again
    const Real earlier = sums[0];
#pragma unroll
    for (int tap = 0; tap < 1 << OTHERS; ++tap) {
      const int inner = tap % 2, outer = tap / 2;
      const Real weight =
          OTHERS == 2 ? weights[0][outer] * weights[OTHERS - 1][inner] : weights[0][inner];
      volumes.add(weight, offset + inner * tracks[OTHERS - 1].stride + outer * tracks[0].stride,
                  sums);
    }
    if (!is_mine) sums[0] = earlier;
  }
  pixel.store(scan, sinogram, ray.step(main, scan.voxel), sums);
}
