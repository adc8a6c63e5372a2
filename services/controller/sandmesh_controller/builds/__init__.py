"""Template builds, and the uploads that they use."""
