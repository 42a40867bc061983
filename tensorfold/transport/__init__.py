"""All-gathers between ranks. Ranks exchange bytes, never sums."""
