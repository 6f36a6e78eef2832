"""Steps and seconds that each optimizer needs to reach the loss of a tuned AdamW."""
