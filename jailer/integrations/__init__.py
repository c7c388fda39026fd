"""Adapters to other libraries. Each module imports its library, which an extra of jailer installs."""
