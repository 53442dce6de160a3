"""Models on the disk: our checkpoints and run folders, and Hugging Face's and llm.c's files."""
