"""What halfstep's own packages share. None of it is for users: they pin core's exact version."""
