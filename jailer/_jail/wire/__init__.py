"""How the caller talks to init: steps go out, and records come back."""
