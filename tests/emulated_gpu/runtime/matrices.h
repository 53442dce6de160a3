// What all matrix instructions share: D = A B + C, with the elements spread over a wave's lanes.
// Sums are in fp32, and each is rounded to the nearest. A card may round them in another way.
#pragma once
#include "arithmetic.h"

// `stubs.py` has the same numbers.
enum Format { F32, TF32, F16, BF16 };

static u32 bytes_of(u64 format) { return format == F16 || format == BF16 ? 2 : 4; }

static float element(const void* registers, u32 index, u64 format) {
  if (format == F16) return ((const _Float16*)registers)[index];
  if (format == BF16) return same_bits<float>((u32)((const u16*)registers)[index] << 16);
  u32 bits = ((const u32*)registers)[index];
  return same_bits<float>(format == TF32 ? bits >> 13 << 13 : bits);  // TF32 has 10 bits of 23
}

// One lane's share of each matrix. A `c` that is null counts as zeros.
struct Fragments {
  float* d;
  const void *a, *b;
  const float* c;
};

static float matrix_a[32][16], matrix_b[16][256];

// `cell(l, r)` is the row and the column of what lane `l` holds in register `r` of C and of D.
template <class Of, class Cell>
static void multiply(Of of, u32 rows, u32 columns, u32 depth, Cell cell) {
  static float sums[32][256];
  u32 registers = rows * columns / launch.wave_size;
  auto for_cells = [&](auto work) {
    for (u32 l = 0; l < launch.wave_size; l++) {
      for (u32 r = 0; r < registers; r++) {
        auto [row, column] = cell(l, r);
        work(of(l), r, sums[row][column]);
      }
    }
  };
  for_cells([](Fragments& mine, u32 r, float& sum) { sum = mine.c ? mine.c[r] : 0; });
  for (u32 i = 0; i < rows; i++)
    for (u32 k = 0; k < depth; k++)
      for (u32 j = 0; j < columns; j++)
        sums[i][j] = fmaf(matrix_a[i][k], matrix_b[k][j], sums[i][j]);
  for_cells([](Fragments& mine, u32 r, float& sum) { mine.d[r] = sum; });
}
