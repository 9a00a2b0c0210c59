"""Uses a finished run: opens its folder, writes its predictions, and exports its model."""
