"""The 8-bit and camera operators of mobile nets."""
