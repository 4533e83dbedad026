"""The public calls that choose among the other layers."""
