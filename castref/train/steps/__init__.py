"""One optimiser step of a recipe, and the plan of how many to take."""
