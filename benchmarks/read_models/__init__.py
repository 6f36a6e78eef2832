"""Run `read_model` on other people's models, with the names of their weights taken away."""
