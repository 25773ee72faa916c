"""The release. It is stated here so that a checkout which is not installed knows it too."""

VERSION = "0.1.0"
