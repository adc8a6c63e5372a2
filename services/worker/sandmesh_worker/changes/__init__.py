"""Lists what has changed on a sandbox's disk, without parsing it: another VM does that."""
