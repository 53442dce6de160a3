"""Train a language model from your text, or fine-tune one, on a GPU or on any laptop."""

import os

__all__ = ["__version__"]
__version__ = "0.1.0"

# After each product, OpenBLAS's threads spin for 2^28 cycles, on the cores that the twins' threads
# need next. 2^20 still bridges two products in a row. NumPy reads this once, when it is imported.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
