"""Runs the solvers on chunks. docs/architecture.md describes the parts."""
