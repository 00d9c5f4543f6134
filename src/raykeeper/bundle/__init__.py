"""One redacted file for support: making it, and reading it back."""
