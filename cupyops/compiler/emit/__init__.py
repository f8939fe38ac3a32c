"""The typed representation of a kernel, and its printers."""
