from images.image_fixtures import debian_layout, image_store, layout, private_registry, registry

__all__ = ["debian_layout", "image_store", "layout", "private_registry", "registry"]
