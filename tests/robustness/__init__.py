"""Fuzzing, threads and streams, leaks, lack of memory, and limits."""
