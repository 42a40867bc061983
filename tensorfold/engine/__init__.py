"""The leader: it starts the ranks, takes requests and drives the rounds. HTTP and Engine both sit on it."""
