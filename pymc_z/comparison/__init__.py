"""Compare and combine estimates of Z."""
