"""Recording what devices do, and writing it out."""
