"""The model: its architecture, its layers, and the arrays that they compute with."""
