executor: slurm  # submit each run as a job, with one task per rank
nodes: 1  # machines per run
gpus_per_node: 0  # one rank per GPU; with 0, num_processes ranks share the nodes' CPUs
cpus_per_task: null  # cores per rank; null: the cluster's default
time: 60  # minutes per job; the run saves checkpoint.grace_period before they end
partition: null  # null: the cluster's default
requeues: 5  # how often a job that ran out of time goes back into the queue
wait: false  # stay until the job has ended; a sweep always does
options: {}  # any other sbatch options, such as {account: lab, mem: 64G}
