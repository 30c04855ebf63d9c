"""Token ids in, token ids out; owns the device. Internal."""
