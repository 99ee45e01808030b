"""What several verbs share: flags, progress bars, signals and files."""
