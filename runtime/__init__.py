"""Runs one plan: compiles its subgraphs, and performs its steps for each request."""
