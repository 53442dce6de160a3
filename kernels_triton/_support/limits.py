"""The largest sizes that the kernels take."""

MAX_HEAD_SIZE = 256
MAX_WIDTH = 16384  # of a layer norm, whose programs hold whole rows in registers
