// Arithmetic that LLVM has no instruction for. What a card approximates is computed in full here.
// Sources: "Floating Point Instructions" in NVIDIA's PTX ISA, and 12.11 of AMD's guide to CDNA4.
#pragma once
#include <cmath>

#include "threads.h"

template <class To, class From>
static To same_bits(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

static float flushed(float x, bool flushes) {
  return flushes && std::fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x;
}

// With `ftz` (flush to zero), subnormal operands and results count as zeros of the same sign.
#define FLOAT_INSTRUCTION(name, formula, ...)                 \
  INSTRUCTION gpu_##name(float* out, u64 ftz, __VA_ARGS__) {  \
    auto in = [ftz](float x) { return flushed(x, ftz); };     \
    *out = flushed(formula, ftz);                             \
  }
FLOAT_INSTRUCTION(exp2, exp2f(in(x)), float x)
FLOAT_INSTRUCTION(log2, log2f(in(x)), float x)
FLOAT_INSTRUCTION(sqrt, sqrtf(in(x)), float x)
FLOAT_INSTRUCTION(rsqrt, 1 / sqrt((double)in(x)), float x)
FLOAT_INSTRUCTION(tanh, tanhf(in(x)), float x)
FLOAT_INSTRUCTION(fabs, fabsf(in(x)), float x)
FLOAT_INSTRUCTION(div, in(x) / in(y), float x, float y)
FLOAT_INSTRUCTION(quick_div, in(x) * flushed(1 / in(y), true), float x, float y)  // div.approx
FLOAT_INSTRUCTION(fma, fmaf(in(x), in(y), in(z)), float x, float y, float z)

INSTRUCTION gpu_add_doubles(double* out, double x, double y) { *out = x + y; }
INSTRUCTION gpu_fma_doubles(double* out, double x, double y, double z) { *out = fma(x, y, z); }

// For an instruction that only moves or joins bits.
INSTRUCTION gpu_copy(void* out, const void* values, u64 offset, u64 size) {
  memcpy(out, (const u8*)values + offset, size);
}

// The host's code calls this to round to bf16: to the nearest, and a tie to the even. The result
// lies in the low half of a float's register.
extern "C" __attribute__((visibility("default"))) float __truncsfbf2(float x) {
  u32 bits = same_bits<u32>(x), half_of_a_step = 0x7fff + (bits >> 16 & 1);
  return same_bits<float>(std::isnan(x) ? 0x7fffu : (bits + half_of_a_step) >> 16);
}
