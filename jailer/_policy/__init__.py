"""What a jail is allowed: the policy, its units, the shipped profiles and the seccomp compiler."""
