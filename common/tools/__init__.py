"""The commands behind `make chat`, `compare`, `doctor`, `merge` and `new`."""
