"""Where tasks run. Nothing here knows of learning, and importing this package does not import torch."""
