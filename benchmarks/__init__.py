"""Speed and memory, measured against peers in the same run. See docs/performance.md."""
