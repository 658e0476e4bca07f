"""`python -m lisa_models` is `lisa`, in the form that `torchrun -m` needs."""

from lisa_models.cli.app import main

if __name__ == "__main__":
    main()
