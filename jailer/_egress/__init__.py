"""The jail's only way out: DNS, a transparent proxy and credentials, all on the caller's side."""
