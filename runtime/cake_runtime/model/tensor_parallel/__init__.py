"""One rank's part in tensor parallelism: its share of the weights, and the sums over all ranks."""
