"""The engine owns the device, and turns prompt token ids into output token ids. This package is internal."""
