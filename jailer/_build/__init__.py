"""Builds images from Dockerfiles: recipe.py reads one, plan.py makes its steps, and builder.py runs them."""
