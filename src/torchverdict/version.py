"""The version. It is here, not in the package's metadata, so that a source tree that is not installed has it too."""

VERSION = "0.3.0"
