"""What every protocol shares: the internal request, its prompt, and its replies."""
