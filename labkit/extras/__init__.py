"""What is built on the lab. Each folder has its own studies and commands, found by their names."""
