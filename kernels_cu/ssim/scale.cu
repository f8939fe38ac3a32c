// The backward pass of a loss whose forward pass saved its gradient:
// out = saved * factor * upstream[n], where n is the element's image.
// With NORMS, there is also the factor norms[n][1], and with READS_RANGE 1 over the data range.
//
// Both arrays are dense and share their strides, so they are walked as flat memory, 16 bytes a
// thread. They may be one array. Bound by memory bandwidth.
//
// Compile-time: Pixel (the stored type), Real (the working type, and the upstream gradient's),
// PER_IMAGE (0 if one upstream number serves every image), NORMS, READS_RANGE, and what the header
// lists.
#include "ssim/ssim_numbers.cuh"

constexpr int PACKET = 16 / sizeof(Pixel);

struct alignas(16) Packet {
  Pixel pixels[PACKET];
};

struct Scale {
  Numbers given;
  int64 size;
  int64 images;
  int64 image_stride;
  int64 upstream_stride;
  int64 norms_stride;
  int64 norm;  // the offset of norms[0][1]
  Real factor;
};

extern "C" __global__ void scale(const Scale p, const Real* __restrict__ upstream,
                                 const Real* __restrict__ norms, const Pixel* saved, Pixel* out,
                                 const Number* __restrict__ numbers) {
  const int64 first = (int64(blockIdx.x) * blockDim.x + threadIdx.x) * PACKET;
  const auto factor_at = [&](int64 i) {
    const int64 n = PER_IMAGE ? i / p.image_stride % p.images : 0;
    Real factor = NORMS ? p.factor * norms[n * p.norms_stride + p.norm] : p.factor;
    if (READS_RANGE) factor *= p.given.scale(numbers, n * p.given.calls / p.images);
    return factor * upstream[n * p.upstream_stride];
  };
  const bool aligned = (int64(saved) | int64(out)) % sizeof(Packet) == 0;
  const bool one_image = !PER_IMAGE || first % p.image_stride + PACKET <= p.image_stride;

  if (aligned && one_image && first + PACKET <= p.size) {
    Packet packet = *reinterpret_cast<const Packet*>(saved + first);
    const Real factor = factor_at(first);
#pragma unroll
    for (int i = 0; i < PACKET; ++i) {
      packet.pixels[i] = Pixel(Real(packet.pixels[i]) * factor);
    }
    *reinterpret_cast<Packet*>(out + first) = packet;
  } else {
#pragma unroll 1
    for (int64 i = first; i < first + PACKET && i < p.size; ++i) {
      out[i] = Pixel(Real(saved[i]) * factor_at(i));
    }
  }
}
