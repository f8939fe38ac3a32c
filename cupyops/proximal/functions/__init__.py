"""Proximal functions."""
