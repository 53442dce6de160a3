"""Finding, downloading and reading data files: text, records and token ids."""
