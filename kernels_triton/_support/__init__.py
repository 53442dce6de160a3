"""What the launchers share: the device, tiles, argument checks and pieces of kernels."""

# The largest sizes that the kernels take. Reading them here needs no Triton.
MAX_HEAD_SIZE = 256
MAX_WIDTH = 16384  # of a layer norm, whose programs hold whole rows in registers
