"""What too much load, a huge request or a crash does to everyone else."""
