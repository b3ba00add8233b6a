"""What both backends compute with: fast matrix products, the flags that choose them, and replay."""
