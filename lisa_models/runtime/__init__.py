"""What every command needs of the machine: hardware, progress, and files that survive a kill."""
