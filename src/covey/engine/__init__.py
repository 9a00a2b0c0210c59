"""Training and evaluating blocks of clients. `sequential` is the reference; `stacked` must equal it."""
