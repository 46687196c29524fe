"""Reading runs back and making sense of them."""
