// A GPU's threads, as fibres on one x86-64 core.
//
// A program (NVIDIA's block, AMD's workgroup) has waves (NVIDIA's warps) of 32 or 64 lanes.
// Programs run one after another. A wave runs alone from one barrier to the next, and its lanes
// keep in lockstep: each pauses before it accesses memory, and before every exchange with the
// others.
#pragma once
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

// What a kernel calls. `stubs.py` says how the arguments arrive.
#define INSTRUCTION extern "C" __attribute__((visibility("default"))) void

// The line of the kernel's IR that is running. The kernel sets it before each instruction.
extern "C" {
__attribute__((visibility("default"))) u32 gpu_site;
}

// `program.py` has the same two structures.
struct Launch {
  void (*kernel)(const u64* arguments);
  const u64* arguments;
  u64 grid[3], waves, wave_size, shared_bytes, tensor_count;
  const u64 (*tensors)[2];  // where each begins and ends, in rising order
};
struct Finding {
  const char* what;
  u32 site, other_site;
};

// Why a lane has paused. The lanes whose reason comes first in this list go on first.
enum Pause { TO_ACCESS, TO_POLL, TO_EXCHANGE, AT_BARRIER, ENDED };

struct Thread {
  void* stack_pointer;
  Pause pause;
  u32 site;
  void* operands;  // what it brings to an exchange
};

constexpr u32 MAX_THREADS = 1024;
constexpr u64 STACK_BYTES = 1 << 20;

static Launch launch;
static Finding finding;
static Thread threads[MAX_THREADS];
static u32 program_id[3], wave, lane;  // of the thread that is running
static void* scheduler_stack_pointer;
static bool has_progressed;
static bool is_loading;  // whether the running thread has only loaded since it last paused

static u32 thread_id() { return wave * launch.wave_size + lane; }

// Pushes the registers that a called function must keep, changes stacks, and pops the other's.
extern "C" void switch_stacks(void** from, void* to);
constexpr int KEPT_REGISTERS = 6;
asm(R"(
  .pushsection .text
switch_stacks:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

static void pause_for(Pause reason) {
  Thread& thread = threads[thread_id()];
  thread.pause = reason;
  thread.site = gpu_site;
  is_loading = false;
  has_progressed |= reason != TO_POLL;
  switch_stacks(&thread.stack_pointer, scheduler_stack_pointer);
}

// Ends the launch. Only a thread may call this, and not the scheduler.
[[noreturn]] static void stop(const char* what, u32 other_site = 0) {
  finding = {what, gpu_site, other_site};
  pause_for(ENDED);
  __builtin_unreachable();
}

// An instruction that the lanes of a wave execute together. Once all have brought their operands,
// lane 0 does the work of all: `work(of)` finds the operands of lane `l` as `of(l)`.
template <class Operands, class Work>
static void exchange(Operands mine, Work work) {
  threads[thread_id()].operands = &mine;
  pause_for(TO_EXCHANGE);
  if (lane != 0) return;
  Thread* lanes = &threads[thread_id()];
  work([lanes](u32 l) -> Operands& { return *static_cast<Operands*>(lanes[l].operands); });
}

// Every lane gets the `value` of the lane that it names.
static void take_from_lane(u32* out, u32 value, u32 source) {
  struct Operands { u32* out; u32 value, source; };
  exchange(Operands{out, value, source}, [](auto of) {
    for (u32 l = 0; l < launch.wave_size; l++) *of(l).out = of(of(l).source).value;
  });
}

// `run_thread` must never return, but pause as ENDED.
static void start_threads(void (*run_thread)()) {
  static u8* stacks = (u8*)mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  for (u32 id = 0; id < launch.waves * launch.wave_size; id++) {
    // The stacks' tops are staggered, or they would all compete for one set of the CPU's cache.
    void** top = (void**)(stacks + (id + 1) * STACK_BYTES - id % 64 * 448);
    void** return_address = top - 2;  // which leaves the stack aligned as after a call
    *return_address = (void*)run_thread;
    threads[id] = {return_address - KEPT_REGISTERS, TO_ACCESS, 0, nullptr};
  }
}

// Runs `wave` until it has ended or needs another wave, and returns which.
static Pause run_wave() {
  Thread *first = &threads[wave * launch.wave_size], *end = first + launch.wave_size;
  auto place = [](const Thread& thread) { return std::pair(thread.pause, thread.site); };
  for (Thread* thread = first; thread != end; thread++)
    if (thread->pause == TO_POLL) thread->pause = TO_ACCESS;

  while (true) {
    // Where lanes have branched apart, those on the earliest line go on, so that they meet again.
    auto next = place(*first);
    for (Thread* thread = first; thread != end; thread++) next = std::min(next, place(*thread));
    auto [pause, site] = next;
    if (pause == TO_POLL || pause == ENDED) return pause;
    for (Thread* thread = first; thread != end && pause != TO_ACCESS; thread++) {
      if (place(*thread) != next) {
        finding = {"an exchange or a barrier that only a part of a wave reaches", site, thread->site};
        return ENDED;
      }
    }
    if (pause == AT_BARRIER) return pause;
    for (lane = 0; lane < launch.wave_size; lane++) {
      if (place(first[lane]) != next) continue;
      gpu_site = site;
      switch_stacks(&scheduler_stack_pointer, first[lane].stack_pointer);
      if (finding.what) return ENDED;
    }
  }
}

// Runs every wave up to a barrier, and releases them. Returns false if the program has ended.
// The waves need not be at the same barrier: AMD's ping-pong loops keep half of them one behind.
static bool run_to_barrier() {
  while (true) {
    u32 count[ENDED + 1] = {}, site[ENDED + 1] = {};
    has_progressed = false;
    for (wave = 0; wave < launch.waves; wave++) {
      Pause pause = run_wave();
      if (finding.what) return false;
      count[pause]++;
      site[pause] = threads[wave * launch.wave_size].site;
    }
    if (count[TO_POLL] && has_progressed) continue;
    if (count[TO_POLL]) finding = {"a wait that never ends", site[TO_POLL]};
    else if (count[ENDED] && count[AT_BARRIER])
      finding = {"a barrier that some waves never reach", site[AT_BARRIER]};
    if (count[AT_BARRIER] < launch.waves) return false;
    for (u32 id = 0; id < launch.waves * launch.wave_size; id++) threads[id].pause = TO_ACCESS;
    return true;
  }
}

INSTRUCTION gpu_thread_id(u32* out) { *out = thread_id(); }
INSTRUCTION gpu_program_id(u32* out, u64 axis) { *out = program_id[axis]; }
INSTRUCTION gpu_program_count(u32* out, u64 axis) { *out = launch.grid[axis]; }
INSTRUCTION gpu_wave_barrier() { pause_for(TO_EXCHANGE); }
