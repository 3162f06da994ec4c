"""The commands behind every figure in the docs. Run each as `python -m benchmarks.NAME` on a quiet machine."""
