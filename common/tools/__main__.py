"""`python -m common.tools` is `llm-recipes`."""

from common.tools.cli import main

if __name__ == "__main__":
    main()
