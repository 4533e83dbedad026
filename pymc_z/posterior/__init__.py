"""The posterior and the evidence of parameters inside an energy."""
