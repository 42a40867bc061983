"""Rank processes, the steps that they run, and the group that the leader drives."""
