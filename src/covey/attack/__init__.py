"""Simulated attacks: what faulty clients train on, and what they send."""

from covey.attack.alone import Gaussian, LabelFlip, NonFinite, Scaling
from covey.attack.colluding import ALIE, IPM, BitFlip, Custom, Mimic, SignFlip

__all__ = ["ALIE", "IPM", "BitFlip", "Custom", "Gaussian", "LabelFlip", "Mimic", "NonFinite", "Scaling", "SignFlip"]
