"""The `llm-recipes` command, which the make targets call. `cli.py` holds its flags. Nothing here is public."""
