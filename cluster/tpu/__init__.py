"""What is known about TPUs, for every process."""
