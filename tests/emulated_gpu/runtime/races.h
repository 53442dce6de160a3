// The race detector. Each cell of memory remembers who last wrote it and who has read it since.
//
// Time is counted in epochs, which barriers separate. Two accesses to a cell race if one changes
// it, and if they come from two waves in one epoch, or from two programs. So a race is found
// whether or not the order in which the waves ran here gave a wrong value.
#pragma once
#include "threads.h"

struct Clock {
  u32 now;
  u32 program_epoch;  // in which this program began. Epoch 0 means "never"

  void start_program() { program_epoch = ++now; }
  bool is_of_another_program(u32 epoch) const { return epoch && epoch < program_epoch; }
};

struct History {
  u32 write_epoch, write_site;
  u32 informed;  // a bit for each wave that sees that write without a barrier
  u32 read_epoch;
  u32 readers;        // a bit for each wave that has read in that epoch
  u32 read_sites[2];  // of the first of those waves, and of another
  u32 first_reader;   // its bit
  u32 earliest_read_epoch, earliest_read_site;
  u32 copy_site;  // of an asynchronous copy that is on its way here, or 0
  u8 coming;      // what that copy brings

  void read(const Clock& clock) {
    if (copy_site) stop("a race: a read does not wait for an asynchronous copy", copy_site);
    if (write_epoch == clock.now && !(informed & me()))
      stop("a race: one wave reads what another has written, with no barrier between", write_site);
    if (clock.is_of_another_program(write_epoch))
      stop("a race: one program reads what another has written", write_site);
    note_reader(clock);
  }

  // A write of the value that is there already, as when several waves hold the same element. It
  // disturbs nobody, but it races with a later change just as a read does.
  void confirm(const Clock& clock) {
    informed |= me();
    note_reader(clock);
  }

  void check_against_copy(u8 value) const {
    if (copy_site && value != coming)
      stop("a race: a write does not wait for an asynchronous copy to that place", copy_site);
  }

  void check_change(const Clock& clock) const {
    if (write_epoch == clock.now && !(informed & me()))
      stop("a race: two waves write one place, with no barrier between", write_site);
    if (read_epoch == clock.now && (readers & ~me())) {
      u32 site_of_another_wave = first_reader == me() ? read_sites[1] : read_sites[0];
      stop("a race: one wave overwrites what another has used, with no barrier between",
           site_of_another_wave);
    }
    if (clock.is_of_another_program(write_epoch))
      stop("a race: two programs write one place", write_site);
    if (clock.is_of_another_program(earliest_read_epoch))
      stop("a race: one program overwrites what another has used", earliest_read_site);
  }

  void change(const Clock& clock) {
    check_change(clock);
    write_epoch = clock.now;
    write_site = gpu_site;
    informed = me();
    note_reader(clock);  // a wave that only confirms this value must not go on to change it
  }

  static u32 me() { return 1u << wave; }

 private:
  void note_reader(const Clock& clock) {
    if (read_epoch != clock.now) {
      if (!read_epoch) earliest_read_epoch = clock.now, earliest_read_site = gpu_site;
      read_epoch = clock.now;
      readers = 0;
      first_reader = me();
    }
    readers |= me();
    read_sites[first_reader != me()] = gpu_site;
  }
};
