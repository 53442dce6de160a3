// What came with NVIDIA's Hopper: wgmma, the copy engine (TMA), and the mbarriers that wait for it.
// The source is NVIDIA's PTX ISA: the entry of the same name, unless a comment names another.
#pragma once
#include <map>

#include "nvidia.h"

// elect.sync picks one lane, and tells each lane whether it is that one.
INSTRUCTION gpu_elect(u32* out) {
  pause_for(TO_EXCHANGE);
  out[0] = 0;
  out[1] = lane == 0;
}

// Both engines see shared memory as rows of 32, 64 or 128 bytes. Against bank conflicts, the place
// of a chunk of 16 bytes in its row is XORed with the address's bits from the seventh on.
// Source: "Swizzling Modes".
static u64 swizzled(u64 address, u64 row_bytes) {
  return row_bytes ? address ^ (address / 128 % (row_bytes / 16) * 16) : address;
}

// Chunks of shared memory that an asynchronous instruction reads. It may do so at any time until
// its wait, so they are read both now and then, and must not have changed.
class LongRead {
 public:
  Chunk read(u64 address) {
    Chunk values;
    Access(SHARED, address, 16, 16).read(&values);
    chunks.emplace_back(address, values);
    return values;
  }

  void hold_until_wait(Queue which) {
    finish_later(which, [chunks = std::move(chunks)] {
      for (auto& [address, before] : chunks) {
        Access place(SHARED, address, 16, 16);
        Chunk now;
        place.read(&now);
        if (now != before)
          stop("a race: what an asynchronous instruction reads is overwritten before its wait",
               place.last_write_site());
      }
    });
  }

 private:
  std::vector<std::pair<u32, Chunk>> chunks;
};

// Reads `count` rows of A, or columns of B, from `first` on, and calls `put(index, k, element)`.
// In a K-major matrix a row of memory runs along the summed dimension, and in a transposed one
// across.
// Sources: "Matrix Descriptor Format" and "Canonical Layouts".
template <class Put>
static void read_operand(LongRead& reads, u64 descriptor, u32 first, u32 count, bool is_transposed,
                         u64 format, Put put) {
  auto field = [=](int bit) { return (descriptor >> bit & 0x3fff) * 16; };
  u64 start = SHARED_BASE + field(0), leading_offset = field(16), stride_offset = field(32);
  u64 base_offset = descriptor >> 49 & 7, swizzle_mode = descriptor >> 62;
  if (base_offset || !swizzle_mode) stop("a descriptor of wgmma that the emulator does not know");
  u64 row_bytes = 256 >> swizzle_mode, size = bytes_of(format), each = 16 / size;

  for (u32 i = 0; i < count; i += is_transposed ? each : 1) {
    for (u32 k = 0; k < 2 * each; k += is_transposed ? 1 : each) {
      u64 index = first + i, offset = index / 8 * stride_offset + index % 8 * row_bytes + k * size;
      if (is_transposed) {
        offset = k / 8 * stride_offset + k % 8 * row_bytes;
        offset += index * size / row_bytes * leading_offset + index * size % row_bytes;
      }
      Chunk values = reads.read(swizzled(start + offset, row_bytes));
      for (u32 e = 0; e < each; e++) {
        if (is_transposed) put(i + e, k, element(&values, e, format));
        else put(i, k + e, element(&values, e, format));
      }
    }
  }
}

// wgmma.mma_async, in which each of four warps computes 16 of 64 rows. A is in registers, or else
// `a` is null. The fragments are mma's; source: mma_traits_sm90_gmma.hpp in NVIDIA's CUTLASS.
// The result is there at once, so a kernel that reads it before its wait is not caught.
INSTRUCTION gpu_wgmma(float* d, const void* a, u64 a_descriptor, u64 b_descriptor, const float* c,
                      u64 adds_c, u64 transposes_a, u64 transposes_b, u64 columns, u64 format) {
  exchange(Fragments{d, a, nullptr, adds_c ? c : nullptr}, [=](auto of) {
    LongRead reads;
    auto put_a = [](u32 row, u32 k, float x) { matrix_a[row][k] = x; };
    auto put_b = [](u32 column, u32 k, float x) { matrix_b[k][column] = x; };
    if (a) gather_a(of, format);
    else read_operand(reads, a_descriptor, wave % 4 * 16, 16, transposes_a, format, put_a);
    read_operand(reads, b_descriptor, 0, columns, transposes_b, format, put_b);
    reads.hold_until_wait(PRODUCTS);
    multiply(of, 16, columns, 32 / bytes_of(format), accumulator_cell);
  });
}

// An mbarrier's phase ends when all arrivals have come, and all the bytes that they announced.
// Here the bytes land as late as they may: when a wave first waits for that phase.
struct Mbarrier {
  struct Delivery {
    Access target;
    Chunk values;
    u32 site;
  };
  i64 arrivals, missing_arrivals, missing_bytes = 0;
  u32 phase = 0, informed = 0;  // a bit for each wave that has seen the last phase end
  std::vector<Delivery> coming, landed;

  void end_phase() {
    u32 own_site = gpu_site;
    for (Delivery& delivery : coming) {
      gpu_site = delivery.site;
      delivery.target.write(&delivery.values);
    }
    gpu_site = own_site;
    landed = std::exchange(coming, {});
    missing_arrivals = arrivals;
    informed = 0;
    phase++;
  }
};
static std::map<u32, Mbarrier> mbarriers;

static Mbarrier& mbarrier_at(u64 address) {
  if (!mbarriers.count(address)) stop("an mbarrier that is not initialised");
  return mbarriers[address];
}

INSTRUCTION gpu_mbarrier_init(u64 address, i64 arrivals, u64 is_enabled) {
  pause_for(TO_ACCESS);
  if (!is_enabled) return;
  Access(SHARED, address, 8, 8);  // which checks where it lies
  if (mbarriers.count(address)) stop("an mbarrier that is initialised twice");
  mbarriers[address] = {arrivals, arrivals};
}

INSTRUCTION gpu_mbarrier_inval(u64 address, u64 is_enabled) {
  pause_for(TO_ACCESS);
  if (is_enabled && !mbarriers.erase(address)) stop("an mbarrier that is not initialised");
}

INSTRUCTION gpu_mbarrier_arrive_expect_tx(u64 address, u64 bytes, u64 is_enabled) {
  pause_for(TO_ACCESS);
  if (!is_enabled) return;
  mbarrier_at(address).missing_bytes += bytes;
  mbarrier_at(address).missing_arrivals--;
}

// A loop around mbarrier.try_wait.parity, which is true once the phase of that parity has ended.
INSTRUCTION gpu_mbarrier_wait(u64 address, u64 parity) {
  pause_for(TO_ACCESS);
  while (mbarrier_at(address).phase % 2 == parity) {
    Mbarrier& barrier = mbarrier_at(address);
    if (barrier.missing_arrivals || barrier.missing_bytes) pause_for(TO_POLL);
    else barrier.end_phase();
  }
  Mbarrier& barrier = mbarrier_at(address);
  if (barrier.informed & History::me()) return;
  barrier.informed |= History::me();
  for (auto& delivery : barrier.landed) delivery.target.acquire();
}

// In the place of the driver's opaque tensor map. `driver.py` fills it, outermost axis first.
struct TensorMap {
  i64 base, element_bytes, swizzle_bytes, shape[3], strides[3], box[3];
};

// cp.async.bulk.tensor moves a box of a tensor, whose `corner` is given innermost axis first. Calls
// `work(shared address, global address, bytes inside the tensor)` for each chunk of 16 bytes.
// Source: the section on TMA in the CUDA C++ Programming Guide.
template <class Work>
static void for_chunks_of_box(const TensorMap& map, const int* corner, u64 shared, Work work) {
  i64 each = 16 / map.element_bytes;
  if (shared % 128 || corner[0] % each) stop("a misaligned access");
  for (i64 z = corner[2]; z < corner[2] + map.box[0]; z++) {
    for (i64 y = corner[1]; y < corner[1] + map.box[1]; y++) {
      for (i64 x = corner[0]; x < corner[0] + map.box[2]; x += each, shared += 16) {
        bool is_inside = std::min({x, y, z}) >= 0 && z < map.shape[0] && y < map.shape[1];
        i64 inside = is_inside ? std::clamp<i64>(map.shape[2] - x, 0, each) : 0;
        i64 offset = z * map.strides[0] + y * map.strides[1] + x;
        work(swizzled(shared, map.swizzle_bytes), map.base + offset * map.element_bytes,
             inside * map.element_bytes);
      }
    }
  }
}

// What lies outside the tensor loads as zeros, which count towards the mbarrier's bytes.
INSTRUCTION gpu_load_box(u64 shared, const TensorMap* map, const int* corner, u64 mbarrier,
                         u64 is_enabled) {
  pause_for(TO_ACCESS);
  if (!is_enabled) return;
  Mbarrier& barrier = mbarrier_at(mbarrier);
  for_chunks_of_box(*map, corner, shared, [&](u64 to, u64 from, u64 size) {
    Chunk values = {};
    if (size) Access(GLOBAL, from, size, 16).read(&values);
    Access target(SHARED, to, 16, 16);
    target.announce(&values);
    barrier.coming.push_back({target, values, gpu_site});
    barrier.missing_bytes -= 16;
  });
}

// What lies outside the tensor is not stored.
INSTRUCTION gpu_store_box(u64 shared, const TensorMap* map, const int* corner, u64 is_enabled) {
  pause_for(TO_ACCESS);
  if (!is_enabled) return;
  if (std::min({corner[0], corner[1], corner[2]}) < 0) stop("a stored box with a negative corner");
  LongRead reads;
  for_chunks_of_box(*map, corner, shared, [&](u64 from, u64 to, u64 size) {
    if (!size) return;
    Chunk values = reads.read(from);
    Access(GLOBAL, to, size, 16).write(&values);
  });
  reads.hold_until_wait(BULK_COPIES);
}
