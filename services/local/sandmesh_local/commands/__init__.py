"""One module for each command: `up`, `down`, `status`, `doctor`, `pki` and a fleet's."""
