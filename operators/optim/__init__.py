"""Update rules, learning rates and the iteration counter."""
