"""From files to batches of tokens. Start with `batch.py` and `source.py`."""
