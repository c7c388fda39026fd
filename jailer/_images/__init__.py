"""The store of OCI images: pulling, unpacking, deriving and saving them."""
