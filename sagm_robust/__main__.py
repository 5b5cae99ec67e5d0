"""`python -m sagm_robust`."""

from sagm_robust.cli import main

if __name__ == "__main__":
    main()
