"""Decides what is fused, which thread computes what, and which buffer holds it."""
