"""Why it died: evidence in, findings out. Deterministic and offline."""
