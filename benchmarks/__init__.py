"""Times a private step against a plain one and against other libraries: `python -m benchmarks`."""
