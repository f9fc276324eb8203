"""Run one module for many clients at once, each with its own weights."""
