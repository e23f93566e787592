"""A stage of several ranks. Rank 0 has the links, and starts a process for each follower."""
