backend: none  # the terminal and metrics.jsonl only
