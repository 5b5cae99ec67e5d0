"""Terminal and HTML views of stored runs."""
