"""A run's record: its job, its folder, and what a resume may change."""
