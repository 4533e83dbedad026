"""The ELBO and the rate–distortion curve."""
