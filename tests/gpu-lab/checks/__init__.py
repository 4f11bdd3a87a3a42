"""The laboratory's checks, which `tests/gpu-lab/run` runs."""
