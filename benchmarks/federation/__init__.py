"""A real federation on this machine: its steadiness, its speed beside Flower and the floor, and its memory."""
