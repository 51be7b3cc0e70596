"""The plumbing that the recipes share. It holds no training loop and never imports a recipe."""
