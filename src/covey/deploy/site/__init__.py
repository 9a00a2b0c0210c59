"""A site: one thread that dials out, fetches a task, does it and answers."""
