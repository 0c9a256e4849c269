"""One image: finding, decoding, resizing and preprocessing it."""
