"""Running a plan: the executor, the task graphs of its passes, and the work on one tile."""
