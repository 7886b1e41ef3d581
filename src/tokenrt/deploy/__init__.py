"""Taking a bundle elsewhere: other runtimes, and checking a device."""
