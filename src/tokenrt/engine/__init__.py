"""Which engine runs a bundle on this machine: tuning, building, probing and timing each."""
