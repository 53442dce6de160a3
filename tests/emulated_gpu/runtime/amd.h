// What AMD's instructions do. `amd.py` maps LLVM's intrinsics to them.
// "MI200", "CDNA4" and "RDNA3" are AMD's reference guides to those instruction set architectures.
#pragma once
#include "matrices.h"
#include "memory.h"

// The hidden arguments of a kernel begin with the number of workgroups along each axis.
// Source: LLVM's AMDGPULowerKernelAttributes.cpp.
INSTRUCTION gpu_implicit_arguments(const u32** out) {
  static u32 counts[64];
  std::fill_n(counts, 64, ~0u);  // the other arguments are not known here
  std::copy_n(launch.grid, 3, counts);
  *out = counts;
}

// Past a buffer's size, loads give 0 and stores do nothing. Triton masks a lane by giving it such
// an offset, and gives every buffer this size. Source: MI200, 9.1.5, on range checking.
constexpr u64 BUFFER_BYTES = 0x7ffffffe;

INSTRUCTION gpu_buffer_load(void* out, u64 base, u64 offset, u64 size) {
  const u8 zeros[16] = {};
  gpu_load(out, GLOBAL, base + offset, size, 1, offset < BUFFER_BYTES, zeros);
}

INSTRUCTION gpu_buffer_store(const void* values, u64 base, u64 offset, u64 size) {
  gpu_store(values, GLOBAL, base + offset, size, 1, offset < BUFFER_BYTES);
}

// V_READLANE_B32, and V_READFIRSTLANE_B32 when all lanes are active. Source: CDNA4, 12.11.
INSTRUCTION gpu_read_lane(u32* out, const u32* value, u64 source) {
  take_from_lane(out, *value, source % launch.wave_size);
}

// DS_BPERMUTE_B32 names the source lane by an address in bytes. Source: its entry in CDNA4.
INSTRUCTION gpu_bpermute(u32* out, u64 address, const u32* value) {
  gpu_read_lane(out, value, address / 4);
}

// DS_SWIZZLE_B32 in its bit-mask mode, which acts on each 32 lanes apart.
// Source: its entry in CDNA4.
INSTRUCTION gpu_swizzle(u32* out, const u32* value, u64 pattern) {
  if (pattern >> 15) stop("a mode of DS_SWIZZLE_B32 that the emulator does not know");
  u32 and_mask = pattern & 31, or_mask = pattern >> 5 & 31, xor_mask = pattern >> 10 & 31;
  take_from_lane(out, *value, (lane & 32) | (((lane & and_mask) | or_mask) ^ xor_mask));
}

// V_PERMLANEX16_B32: each lane has four bits that choose a lane of the other row of 16.
// Source: RDNA3, 16.12.
INSTRUCTION gpu_permlanex16(u32* out, const u32* value, u64 low_choices, u64 high_choices) {
  u32 choice = (high_choices << 32 | low_choices) >> 4 * (lane % 16) & 15;
  take_from_lane(out, *value, (lane / 16 ^ 1) * 16 + choice);
}

// The lane that DPP (data-parallel primitives) reads, or -1 if there is none. A row has 16 lanes.
// Sources: MI200, 13.3.9, and LLVM's AMDGPUModifierSyntax.rst. Neither says what a broadcast gives
// to the rows before its source. As in gem5's model of Vega, those have no source here.
static int dpp_source(u32 control) {
  int self = lane, column = self % 16, row_start = self - column, count = control % 16;
  if (control <= 0xff) return self / 4 * 4 + (control >> 2 * (self % 4) & 3);    // quad_perm
  if (control - count == 0x100) return column + count < 16 ? self + count : -1;  // row_shl
  if (control - count == 0x110) return column - count >= 0 ? self - count : -1;  // row_shr
  if (control - count == 0x120) return row_start + (column + 16 - count) % 16;   // row_ror
  if (control == 0x140) return row_start + 15 - column;                          // row_mirror
  if (control == 0x141) return self / 8 * 8 + 7 - self % 8;                      // row_half_mirror
  if (control == 0x142) return row_start - 1;                                    // row_bcast:15
  if (control == 0x143) return self >= 32 ? 31 : -1;                             // row_bcast:31
  if (control - count == 0x150) return row_start + count;                        // row_share
  if (control - count == 0x160) return row_start + (column ^ count);             // row_xmask
  stop("a control of DPP that the emulator does not know");
}

// V_MOV_B32 with DPP. The masks say which rows, and which banks of four lanes, are written at all.
INSTRUCTION gpu_dpp(u32* out, const u32* old, const u32* value, u64 control, u64 row_mask,
                    u64 bank_mask, u64 bound_control) {
  int source = dpp_source(control);
  bool is_written = (row_mask >> lane / 16 & 1) && (bank_mask >> lane % 16 / 4 & 1);
  take_from_lane(out, *value, std::max(source, 0));
  if (!is_written) *out = *old;
  else if (source < 0) *out = bound_control ? 0 : *old;
}

// V_PERM_B32: each byte of `choices` picks one of eight bytes, a sign, or a constant.
// Source: CDNA4, 12.11.
INSTRUCTION gpu_permute_bytes(u8* out, u64 high, u64 low, u64 choices) {
  u64 both = high << 32 | low;
  for (int i = 0; i < 4; i++) {
    u8 choice = choices >> 8 * i;
    if (choice < 8) out[i] = both >> 8 * choice;
    else if (choice < 12) out[i] = both >> (16 * (choice - 8) + 15) & 1 ? 0xff : 0;
    else out[i] = choice == 12 ? 0 : 0xff;
  }
}

// V_MFMA_F32_*, for one block of `side` by `side`, on a wave of 64. Each group of `side` lanes
// holds a stretch of the summed dimension, for all rows of A and all columns of B.
// Source: InstCalcGfx9 in AMD's amd_matrix_instruction_calculator. That the MI200 flushes subnormal
// operands and results in 16 bits is from MIOpen's page on its MFMA.
INSTRUCTION gpu_mfma(float* d, const void* a, const void* b, const float* c, u64 side, u64 depth,
                     u64 format, u64 flushes_subnormals) {
  exchange(Fragments{d, a, b, c}, [=](auto of) {
    float least = !flushes_subnormals ? 0 : format == F16 ? 0x1p-14f : 0x1p-126f;
    auto operand = [=](const void* registers, u32 index) {
      float x = element(registers, index, format);
      return fabsf(x) < least ? 0 : x;
    };
    u32 groups = 64 / side, stretch = depth / groups;
    for (u32 l = 0; l < 64; l++) {
      for (u32 e = 0; e < stretch; e++) {
        u32 k = l / side * stretch + e;
        matrix_a[l % side][k] = operand(of(l).a, e);
        matrix_b[k][l % side] = operand(of(l).b, e);
      }
    }
    multiply(of, side, side, depth, [=](u32 l, u32 r) {  // the groups take turns of four rows
      return std::pair((r / 4 * groups + l / side) * 4 + r % 4, l % side);
    });
  });
  for (u32 r = 0; r < side * side / 64; r++) d[r] = flushed(d[r], flushes_subnormals);
}

// V_WMMA_F32_16X16X16_*, on RDNA 3 with a wave of 32. A lane holds a row of A and a column of B.
// Source: the class for gfx11 in the same calculator.
INSTRUCTION gpu_wmma(float* d, const void* a, const void* b, const float* c, u64 format) {
  exchange(Fragments{d, a, b, c}, [=](auto of) {
    for (u32 l = 0; l < 16; l++) {
      if (memcmp(of(l).a, of(l + 16).a, 32) || memcmp(of(l).b, of(l + 16).b, 32))
        stop("a WMMA whose operands differ between the halves of a wave");
      for (u32 k = 0; k < 16; k++) {
        matrix_a[l][k] = element(of(l).a, k, format);
        matrix_b[k][l] = element(of(l).b, k, format);
      }
    }
    multiply(of, 16, 16, 16, [](u32 l, u32 r) { return std::pair(2 * r + l / 16, l % 16); });
  });
}
