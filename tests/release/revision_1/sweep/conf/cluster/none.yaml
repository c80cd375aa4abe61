executor: none  # train here, in this process's own workers
