"""log Z without sampling: by quadrature, as a series, or by enumeration."""
