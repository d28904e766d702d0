"""Jobs as the command line runs them: options, job files and batches."""
