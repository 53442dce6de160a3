// Global and shared memory. Every access is checked for its bounds, its alignment and races.
#pragma once
#include <cstdlib>
#include <memory>
#include <vector>

#include "races.h"

// LLVM's numbers for the address spaces, which are the same for both makers.
enum Space { GLOBAL = 1, SHARED = 3 };

// Where a kernel believes that shared memory begins. `retarget.py` has the same number.
constexpr u32 SHARED_BASE = 1 << 20;

// A tensor, several that overlap, or the shared memory. A cell is 2^`cell_shift` bytes.
struct Region {
  u64 begin, end;
  u8* bytes;
  u32 cell_shift;
  std::unique_ptr<History[], void (*)(void*)> cells{nullptr, free};

  void forget_history() {  // calloc spends nothing on the pages that are never touched
    cells.reset((History*)calloc(((end - begin) >> cell_shift) + 1, sizeof(History)));
  }
};

static std::vector<Region> tensors;
static Region shared_memory;
static Clock global_clock, shared_clock;
static bool barrier_orders_global;

static void map_tensors() {
  tensors.clear();
  for (u64 i = 0; i < launch.tensor_count; i++) {
    auto [begin, end] = launch.tensors[i];
    // No kernel stores less than 16 bits to a tensor, so two bytes can share a cell.
    if (tensors.empty() || begin >= tensors.back().end)
      tensors.push_back({begin, end, (u8*)begin, 1});
    tensors.back().end = std::max(tensors.back().end, end);
  }
  for (Region& tensor : tensors) tensor.forget_history();
  global_clock = {};
}

static void start_program_memory() {
  static std::vector<u8> bytes;
  bytes.assign(launch.shared_bytes, 0xff);  // which is a NaN in every type
  shared_memory = {SHARED_BASE, SHARED_BASE + launch.shared_bytes, bytes.data(), 0};
  shared_memory.forget_history();
  shared_clock = {1};
  global_clock.start_program();
  barrier_orders_global = true;
}

static void pass_barrier() {
  shared_clock.now++;
  if (barrier_orders_global) global_clock.now++;
  barrier_orders_global = true;
}

// Some bytes of memory, which are known to lie inside it.
class Access {
 public:
  Access(u64 space, u64 address, u64 size, u64 alignment) : size(size) {
    if (space == SHARED) address = (u32)address;  // such pointers have 32 bits on a GPU
    if (address % alignment) stop("a misaligned access");
    auto holds = [&](const Region& r) {
      return r.begin <= address && address < r.end && size <= r.end - address;
    };
    const Region* region = &shared_memory;
    if (space == GLOBAL) {
      auto found = std::find_if(tensors.begin(), tensors.end(), holds);
      if (found == tensors.end()) stop("an access outside the kernel's tensors");
      region = &*found;
    }
    if (!holds(*region)) stop("an access outside the program's shared memory");
    u64 offset = address - region->begin;
    bytes = region->bytes + offset;
    cell_bytes = std::min<u64>(1 << region->cell_shift, size);
    cells = &region->cells[offset >> region->cell_shift];
    clock = space == GLOBAL ? &global_clock : &shared_clock;
  }

  void read(void* out) const {
    for_cells([&](History& cell, u64) { cell.read(*clock); });
    memcpy(out, bytes, size);
  }

  void write(const void* values) const {
    for_cells([&](History& cell, u64 at) {
      cell.check_against_copy(((const u8*)values)[at]);
      cell.copy_site = 0;
      if (differs(values, at)) cell.change(*clock);
      else cell.confirm(*clock);
    });
    memcpy(bytes, values, size);
  }

  // An asynchronous copy may land at any time from now until its `write`.
  void announce(const void* values) const {
    for_cells([&](History& cell, u64 at) {
      cell.check_against_copy(((const u8*)values)[at]);
      if (!differs(values, at)) return;
      cell.coming = ((const u8*)values)[at];
      cell.check_change(*clock);
      cell.copy_site = gpu_site;
    });
  }

  // This wave has waited for the last write here, and so needs no barrier to see it.
  void acquire() const {
    for_cells([](History& cell, u64) { cell.informed |= History::me(); });
  }

  u32 last_write_site() const { return cells->write_site; }

 private:
  template <class Work>
  void for_cells(Work work) const {
    History* cell = cells;
    for (u64 at = 0; at < size; at += cell_bytes) work(*cell++, at);
  }

  bool differs(const void* values, u64 at) const {
    const u8 *old = bytes + at, *given = (const u8*)values + at;
    return old[0] != given[0] || old[cell_bytes - 1] != given[cell_bytes - 1];
  }

  u8* bytes;
  u64 size, cell_bytes;
  History* cells;
  const Clock* clock;
};

INSTRUCTION gpu_load(void* out, u64 space, u64 address, u64 size, u64 alignment, u64 is_enabled,
                     const void* otherwise) {
  if (!is_loading) pause_for(TO_ACCESS);  // loads in a row need no order among the lanes
  is_loading = true;
  if (is_enabled) Access(space, address, size, alignment).read(out);
  else memcpy(out, otherwise, size);
}

INSTRUCTION gpu_store(const void* values, u64 space, u64 address, u64 size, u64 alignment,
                      u64 is_enabled) {
  pause_for(TO_ACCESS);
  if (is_enabled) Access(space, address, size, alignment).write(values);
}

// Every barrier orders shared memory. It orders global memory if every wave's barrier says so.
// Sources: "bar, barrier" in the PTX ISA, and "Fence and Address Spaces" in LLVM's AMDGPUUsage.rst.
// AMD's barrier by itself waits for no access, and the wait counts before it are not checked here.
INSTRUCTION gpu_barrier(u64 orders_global) {
  if (!orders_global) barrier_orders_global = false;
  pause_for(AT_BARRIER);
}
