"""Public data sets (URLs, downloads, archive readers) and synthetic images."""
