"""How work is run: batched functions, threads, executors, checkpoints and random streams."""
