// Stored number formats, read and written as fp32. Each 16-bit conversion is one PTX instruction,
// so NVRTC needs none of a toolkit's headers.
#pragma once

struct fp32 {
  float bits;
  __device__ float get() const { return bits; }
  __device__ void set(float x) { bits = x; }
};

struct fp16 {
  unsigned short bits;
  __device__ float get() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  __device__ void set(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
};

struct bf16 {
  unsigned short bits;
  __device__ float get() const { return __uint_as_float(unsigned(bits) << 16); }  // half an fp32
  __device__ void set(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
};
