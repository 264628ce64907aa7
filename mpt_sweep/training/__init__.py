"""The training loop, and the methods and priors that it runs."""
