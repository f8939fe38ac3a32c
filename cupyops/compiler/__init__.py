"""Turns a graph of nodes into a pass. docs/generator.md follows the way. All of it is private."""
