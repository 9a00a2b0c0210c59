"""The aggregator: the round loop on the caller's thread, HTTPS on one event loop, and two threads for the disk."""
