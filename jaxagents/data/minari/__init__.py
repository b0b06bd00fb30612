"""Reading and writing Minari data sets."""
