"""A small compiler from array programs to machine code that runs one particle in each SIMD lane."""
