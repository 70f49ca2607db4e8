"""LiteRT files. Importing this package needs no extra: its modules load on demand."""
