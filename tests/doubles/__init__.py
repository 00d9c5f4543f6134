"""Stand-ins for tests that need no real Ray: its log directories, a store that fails, a stepped clock."""
