"""Finding datasets, reading their rows, and making conversations of them."""
