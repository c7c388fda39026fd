"""Programs that run inside the jail. They are sent there as text, and never imported here."""
