"""What `c2dropout check` finds in a script. It reads the source, and runs none of it."""
