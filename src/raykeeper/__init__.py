"""The flight recorder and watchman for Ray clusters."""
