"""Speed as ratios, measured interleaved in one run. docs/performance.md has the method."""
