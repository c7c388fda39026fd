"""OCI images, unpacked once into root folders."""
