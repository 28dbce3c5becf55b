"""Reads tensors' bits on any device, without waiting for it."""
