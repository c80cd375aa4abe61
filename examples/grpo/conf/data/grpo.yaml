_target_: grpo.problems
