"""The measurements behind docs/performance.md. Internal, and not in the wheel."""
