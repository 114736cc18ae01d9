"""The commands, one file for each subject. Each file lists its own in `COMMANDS`."""
