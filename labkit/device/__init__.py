"""Work with a real device or the vendor's tools. Whatever can crash runs in a child process."""
