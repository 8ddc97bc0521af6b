"""Apply a model to new rows."""
