"""The resident engine: a round that stays on the device, in steps of a few fixed shapes that a GPU can replay."""
