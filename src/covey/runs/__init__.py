"""What a run keeps: its folder, checkpoints, history and clients' state."""
