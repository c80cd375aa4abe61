"""Where a run's numbers go: the terminal, metrics.jsonl, wandb and curves.png."""
