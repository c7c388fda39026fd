"""Turns a JailSpec into the steps that build a jail. Nothing here starts anything."""
