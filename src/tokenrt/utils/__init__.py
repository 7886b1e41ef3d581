"""Plumbing that knows nothing of networks: files, processes, URLs, the console and timing."""
