"""One reader for each layout. Each returns a `Labelled` if it recognises the `Tree`."""
