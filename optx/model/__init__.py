"""What optx learns from a model: what each weight is, and which rows of a table it reads."""
