"""Train a language model from your text, or fine-tune one, on a GPU or on any laptop."""

import os
import sys

__all__ = ["__version__"]
__version__ = "0.1.0"

# After each product, OpenBLAS's threads spin for 2^28 cycles, on the cores that the twins' threads
# need next. 2^20 still bridges two products in a row. NumPy reads this once, when it is imported.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")

# `python -m gpt2.train` imports for a while before its `main` is there to catch Ctrl-C.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].startswith("gpt2."):
    sys.excepthook = lambda kind, *rest: (
        os._exit(130) if kind is KeyboardInterrupt else sys.__excepthook__(kind, *rest)
    )
