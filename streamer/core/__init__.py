"""The engine thread, and what it decides with: requests, the scheduler and the prefix cache."""
