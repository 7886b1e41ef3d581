"""The release's number. The package's metadata is read from here."""

__version__ = "0.5.0"
