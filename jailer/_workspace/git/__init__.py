"""Git repositories in a workspace: what git in a jail is given, and how its history reaches the host."""
