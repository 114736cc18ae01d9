"""What the fleet runs: `redraft worker --app workers.app:app`."""
