"""Results: adapters and full models that other libraries load, and opening them again."""
