"""Results: adapters and whole models that other libraries load, and opening them again."""
