"""Evaluating a model: its loss on data, its scores on tasks, and its agreement with llm.c."""
