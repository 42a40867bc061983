"""What runs when. Nothing here does I/O or reads a clock, and nothing here changes a reply."""
