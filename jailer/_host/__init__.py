"""What this machine offers: ids, cgroups, system folders, the interpreter."""
