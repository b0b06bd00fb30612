"""From the flat columns of a log to `Steps`, on the host."""
