// The library that retargeted kernels call, and the function through which Python launches them.
#include "amd.h"
#include "hopper.h"

static void run_thread() {
  launch.kernel(launch.arguments);
  finish_reads_at_exit();
  pause_for(ENDED);
}

extern "C" __attribute__((visibility("default"))) Finding launch_kernel(const Launch* given) {
  launch = *given;
  finding = {};
  map_tensors();
  auto [across, down, deep] = launch.grid;
  for (u64 index = 0; index < across * down * deep && !finding.what; index++) {
    program_id[0] = index % across;
    program_id[1] = index / across % down;
    program_id[2] = index / across / down;
    start_program_memory();
    start_threads(run_thread);
    forget_pending();
    mbarriers.clear();
    while (run_to_barrier()) pass_barrier();
  }
  return finding;
}
