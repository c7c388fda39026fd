from images.image_fixtures import debian_layout, image_store, layout, private_registry, programs, registry
from images.scripted_registry import scripted

__all__ = ["debian_layout", "image_store", "layout", "private_registry", "programs", "registry", "scripted"]
