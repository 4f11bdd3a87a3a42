"""The trial on a real card: `pack` makes the bundle, and `main` is what the bundle runs."""
