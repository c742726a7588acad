"""`python -m avl_prompts`, which is how torchrun starts the command line."""

from avl_prompts.cli import main

if __name__ == "__main__":
    main()
