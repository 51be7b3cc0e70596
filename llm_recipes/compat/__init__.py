"""All that serves earlier releases: their names, and their rules for flags, layers, data and runs. Users' copies
and stored runs rely on it. common/released.py loads a part of it when one of those asks; new code never does."""
