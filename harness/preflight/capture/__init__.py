"""A host's facts in a file, so that `doctor` can judge them on any machine."""
