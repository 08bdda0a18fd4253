"""One pipeline, and a small backend for each way to reach the device."""
