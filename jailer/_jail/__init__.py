"""From a policy and the host's facts to a running init."""
