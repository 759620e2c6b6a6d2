"""Generated tasks on which attention patterns and depth can be measured."""
