"""What users get back: results, traces, comparisons, files and plots."""
