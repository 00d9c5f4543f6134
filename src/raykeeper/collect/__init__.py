"""Moving the bytes of Ray's log directories into an archive."""
