"""The Q8_0 format: its layout, and a readable codec that states the arithmetic."""
