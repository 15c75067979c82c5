"""Arrays and models to bytes."""
