"""`python -m llm_recipes` is `llm-recipes`."""

from llm_recipes.cli import main

if __name__ == "__main__":
    main()
