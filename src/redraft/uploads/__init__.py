"""Files that people upload to start a batch from, each with the job file that goes with it."""
