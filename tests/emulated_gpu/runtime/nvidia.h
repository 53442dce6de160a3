// What NVIDIA's instructions do, up to Ampere's. `nvidia.py` maps intrinsics and PTX to them.
// The source is NVIDIA's PTX ISA: the entry of the same name, unless a comment names another.
#pragma once
#include <array>
#include <deque>
#include <functional>

#include "matrices.h"
#include "memory.h"

// libdevice asks how it was compiled. Triton has it flush subnormal numbers, and take quick roots.
// Source: LLVM's NVVMReflect.cpp.
INSTRUCTION gpu_reflect(u32* out, const char* question) {
  if (!strcmp(question, "__CUDA_FTZ")) *out = 1;
  else if (!strcmp(question, "__CUDA_PREC_SQRT")) *out = 0;
  else stop("a question of __nvvm_reflect that the emulator does not know");
}

// shfl.sync. A lane whose source lies outside its segment keeps its own value.
enum Shuffle { INDEX, UP, DOWN, BUTTERFLY };
INSTRUCTION gpu_shuffle(u32* out, u64 mode, const u32* value, u64 b, u64 c) {
  int self = lane, operand = b & 31, clamp = c & 31, segment_mask = c >> 8 & 31;
  int first = self & segment_mask, limit = first | (clamp & ~segment_mask);
  int source = first | (operand & ~segment_mask);
  if (mode == UP) source = self - operand;
  if (mode == DOWN) source = self + operand;
  if (mode == BUTTERFLY) source = self ^ operand;
  bool is_inside = mode == UP ? source >= limit : source <= limit;
  take_from_lane(out, *value, is_inside ? source : self);
}

// redux.sync, of signed integers.
enum Reduction { ADD, MIN, MAX };
INSTRUCTION gpu_redux(int* out, u64 mode, u64 value) {
  exchange(std::pair(out, (int)value), [=](auto of) {
    i64 result = of(0).second;
    for (u32 l = 1; l < 32; l++) {
      i64 x = of(l).second;
      result = mode == ADD ? result + x : mode == MIN ? std::min(result, x) : std::max(result, x);
    }
    for (u32 l = 0; l < 32; l++) *of(l).first = result;
  });
}

// ldmatrix and stmatrix move one, two or four matrices of 8 by 8 elements of 16 bits. Each eight
// lanes give the addresses of one's rows. Each four lanes hold a row, or a column if transposed.
static void move_matrices(u16* registers, u64 address, u32 count, bool is_transposed, bool loads) {
  exchange(std::pair(registers, address), [=](auto of) {
    for (u32 matrix = 0; matrix < count; matrix++) {
      for (u32 row = 0; row < 8; row++) {
        Access place(SHARED, of(8 * matrix + row).second, 16, 16);
        u16 values[8];
        if (loads) place.read(values);
        for (u32 column = 0; column < 8; column++) {
          u32 index = is_transposed ? 8 * column + row : 8 * row + column;
          u16& held = of(index / 2).first[2 * matrix + index % 2];
          if (loads) held = values[column];
          else values[column] = held;
        }
        if (!loads) place.write(values);
      }
    }
  });
}

INSTRUCTION gpu_ldmatrix(u16* out, u64 address, u64 count, u64 is_transposed) {
  move_matrices(out, address, count, is_transposed, true);
}

INSTRUCTION gpu_stmatrix(u16* values, u64 address, u64 count, u64 is_transposed) {
  move_matrices(values, address, count, is_transposed, false);
}

// In mma and wgmma the summed dimension is eight registers long, and each four lanes share a row of
// A. A lane's four registers lie in the top left, bottom left, top right and bottom right quarters.
template <class Of>
static void gather_a(Of of, u64 format) {
  u32 packed = 4 / bytes_of(format);
  for (u32 l = 0; l < 32; l++)
    for (u32 r = 0; r < 4; r++)
      for (u32 e = 0; e < packed; e++)
        matrix_a[r % 2 * 8 + l / 4][(r / 2 * 4 + l % 4) * packed + e] =
            element(of(l).a, r * packed + e, format);
}

// In each eight columns of the result, a lane holds two neighbours of a row, and the two 8 below.
static std::pair<u32, u32> accumulator_cell(u32 l, u32 r) {
  return {r % 4 / 2 * 8 + l / 4, r / 4 * 8 + l % 4 * 2 + r % 2};
}

// mma.sync, as m16n8k16 in 16 bits and as m16n8k8 in TF32. Source: "Matrix Fragments for
// mma.m16n8k16" and the like. That TF32 drops its low bits is published only for wgmma.
INSTRUCTION gpu_mma(float* d, const void* a, const void* b, const float* c, u64 format) {
  exchange(Fragments{d, a, b, c}, [=](auto of) {
    u32 packed = 4 / bytes_of(format);
    gather_a(of, format);
    for (u32 l = 0; l < 32; l++)
      for (u32 r = 0; r < 2; r++)
        for (u32 e = 0; e < packed; e++)
          matrix_b[(r * 4 + l % 4) * packed + e][l / 4] = element(of(l).b, r * packed + e, format);
    multiply(of, 16, 8, 8 * packed, accumulator_cell);
  });
}

// The commit_group and wait_group of cp.async, of cp.async.bulk and of wgmma.
// A thread commits its asynchronous operations in groups, and waits until only the newest few
// groups are left. Here an operation uses shared memory until that wait, so that a missing wait
// shows.
enum Queue { COPIES, BULK_COPIES, PRODUCTS, QUEUE_COUNT };
struct Pending {
  struct Operation {
    u32 group, site;
    std::function<void()> finish;
  };
  std::deque<Operation> operations;
  u32 committed;
};
static Pending pending[MAX_THREADS][QUEUE_COUNT];

static void forget_pending() {
  for (u32 id = 0; id < launch.waves * launch.wave_size; id++)
    for (Pending& queue : pending[id]) queue.operations.clear();
}

static void finish_later(Queue which, std::function<void()> finish) {
  Pending& queue = pending[thread_id()][which];
  queue.operations.push_back({queue.committed, gpu_site, std::move(finish)});
}

static void finish_oldest(Pending& queue) {
  gpu_site = queue.operations.front().site;
  queue.operations.front().finish();
  queue.operations.pop_front();
}

// What a thread has never waited for has been reading shared memory until the thread's end.
static void finish_reads_at_exit() {
  for (Queue which : {BULK_COPIES, PRODUCTS}) {
    Pending& queue = pending[thread_id()][which];
    while (!queue.operations.empty()) finish_oldest(queue);
  }
}

INSTRUCTION gpu_commit_group(u64 which) { pending[thread_id()][which].committed++; }

INSTRUCTION gpu_wait_group(u64 which, u64 left) {
  pause_for(TO_ACCESS);
  Pending& queue = pending[thread_id()][which];
  while (!queue.operations.empty() && queue.committed - queue.operations.front().group > left)
    finish_oldest(queue);
}

using Chunk = std::array<u8, 16>;

// cp.async, from global to shared memory. What lies past `source_size` is filled with zeros.
INSTRUCTION gpu_copy_async(u64 to, u64 from, u64 size, u64 source_size, u64 is_enabled) {
  pause_for(TO_ACCESS);
  if (!is_enabled) return;
  Chunk values = {};
  if (source_size) Access(GLOBAL, from, source_size, size).read(&values);
  Access target(SHARED, to, size, size);
  target.announce(&values);
  finish_later(COPIES, [=] { target.write(&values); });
}
