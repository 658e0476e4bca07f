"""`python -m lisa_models` is `lisa`, in the form that `torchrun -m` needs."""

from lisa_launcher import lisa

if __name__ == "__main__":
    lisa()
