"""Your code: a model, its data and a loop. conf/experiment/project.yaml puts them together."""
