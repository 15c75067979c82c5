"""Completion of tables whose rows hold keys and a value."""
