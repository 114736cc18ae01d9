"""What people do: the inbox, decisions, edits, audits and review sheets."""
