"""Which rank holds which tokens. It is pure arithmetic."""
