"""Memory and speed on generated data of FLAIR's and Stack Overflow's shapes, and on ten million clients."""
