"""From whatever a user passes to a source or a stream."""
