"""The five operators as functions, which check their arguments and call the ops."""
