"""Turns a graph of nodes into fused kernels. docs/generator.md follows a graph through it."""
