"""The parts of make_model.py: the file format, random weights, the planted rule, and a module for each family."""
